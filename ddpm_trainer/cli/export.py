"""Write a run's weights for other tools."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.console import say
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.settings import PathText, Section, check


class ExportFlags(Section):
    """The export"""

    run: PathText = ""
    out: PathText | None = None
    """A new or empty folder."""
    format: Literal["safetensors", "diffusers", "lora"] = "safetensors"
    """For ddpm_trainer.load; a stock pipeline, with any LoRA merged; or the LoRA adapter alone."""
    weights: Literal["ema", "live"] = "ema"
    """The moving average, or the weights of the last step."""


def run(arguments: Sequence[str]) -> None:
    typed = parse("export", __doc__, [ExportFlags], arguments, ("run", "a run folder or a checkpoint"))
    flags = ExportFlags(**check(typed, [ExportFlags]))
    if flags.out is None:
        raise TrainerError("Say where to write, with --out DIR.")

    from ddpm_trainer.exporting import export
    from ddpm_trainer.loading import open_model

    model, place = open_model(flags.run, flags.weights == "ema")
    provenance = f"These are the {'averaged' if flags.weights == 'ema' else 'live'} weights of {Path(place).name}."
    export(model.eval(), flags.format, Path(flags.out), provenance)
    say(f"Wrote {flags.out}; its README.md shows how to load it.")
