"""`ddpm-trainer export`: a run's weights for other tools."""

from pathlib import Path

from ddpm_trainer.config.commands import ExportOptions
from ddpm_trainer.config.weights import WeightOptions
from ddpm_trainer.weights.export import export
from ddpm_trainer.weights.posthoc_ema import open_chosen


def export_run(options: ExportOptions, weights: WeightOptions, out: Path) -> None:
    """Write the chosen weights, with a card that says which they are."""
    opened = open_chosen(options.run, weights)
    kind = "averaged" if weights.weights == "ema" else "live"
    length = f", at an EMA length of {weights.ema_length:g}" if weights.ema_length else ""
    provenance = f"These are the {kind} weights of {Path(opened.location).name}{length}."
    export(opened.model, options.format, out, provenance)
