"""Write a run's weights for other tools."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.section import PathText, Section, check, select
from ddpm_trainer.core.console import say
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.weights.options import WeightFlags


class ExportFlags(Section):
    """The export"""

    run: PathText = ""
    out: PathText | None = None
    """A new or empty folder."""
    format: Literal["safetensors", "diffusers", "lora"] = "safetensors"
    """For ddpm_trainer.load; a stock pipeline, with any LoRA merged; or the LoRA adapter alone."""


def run(arguments: Sequence[str]) -> None:
    sections = (ExportFlags, WeightFlags)
    values = check(parse("export", __doc__, sections, arguments, ("run", "a run folder or a checkpoint")), sections)
    flags, weights = ExportFlags(**select(values, ExportFlags)), WeightFlags(**select(values, WeightFlags))
    if flags.out is None:
        raise TrainerError("Say where to write, with --out DIR.")

    from ddpm_trainer.weights.autoguidance import open_chosen
    from ddpm_trainer.weights.export import export

    model, place, _ = open_chosen(flags.run, weights)
    length = f", at an EMA length of {weights.ema_length:g}" if weights.ema_length else ""
    provenance = (
        f"These are the {'averaged' if weights.weights == 'ema' else 'live'} weights of {Path(place).name}{length}."
    )
    export(model.eval(), flags.format, Path(flags.out), provenance)
    say(f"Wrote {flags.out}; its README.md shows how to load it.")
