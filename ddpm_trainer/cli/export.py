"""Write a run's weights for other tools."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import Positional, parse
from ddpm_trainer.config.commands import ExportOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.weights import WeightOptions
from ddpm_trainer.core.console import say
from ddpm_trainer.errors import TrainerError

_SECTIONS = (ExportOptions, WeightOptions)
_RUN = Positional("run", "a run folder or a checkpoint")


def run(arguments: Sequence[str]) -> None:
    flags = Layer.checked(parse("export", __doc__, _SECTIONS, arguments, _RUN), _SECTIONS)
    options = flags.section(ExportOptions)
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")

    from ddpm_trainer.commands.export import export_run

    export_run(options, flags.section(WeightOptions), Path(options.out))
    say(f"Wrote {options.out}; its README.md shows how to load it.")
