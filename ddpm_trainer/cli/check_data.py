"""Tell what would be read from some data, what would be skipped, and why."""

from collections.abc import Sequence

from ddpm_trainer.cli.flags import Positional, parse
from ddpm_trainer.config.commands import PictureOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.layers import Layer

_SECTIONS = (ReadingOptions, PictureOptions)
_DATA = Positional("data", "anything that --data takes")


def run(arguments: Sequence[str]) -> None:
    flags = Layer.checked(parse("check-data", __doc__, _SECTIONS, arguments, _DATA), _SECTIONS)

    from ddpm_trainer.commands.check_data import check_data

    check_data(flags.section(ReadingOptions), flags.section(PictureOptions))
