"""Write a run's weights for other tools."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import ExportOptions
from ddpm_trainer.config.weights import WeightOptions
from ddpm_trainer.core.console import say
from ddpm_trainer.errors import TrainerError

COMMAND = Command(
    "export",
    __doc__,
    sections=(ExportOptions, WeightOptions),
    positional=Positional("run", "a run folder or a checkpoint"),
    examples=("results/photos --out exported", "results/photos/model-3.pt --out earlier"),
    everyday={
        "out": "A new or empty folder.",
        "format": "safetensors, for ddpm_trainer.load; diffusers; or lora. Default: safetensors.",
        "weights": "ema or live. Default: ema.",
    },
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)
    options = flags.section(ExportOptions)
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")

    from ddpm_trainer.commands.export import export_run

    export_run(options, flags.section(WeightOptions), Path(options.out))
    say(f"Wrote {options.out}; its README.md shows how to load it.")
