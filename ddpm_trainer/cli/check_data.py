"""Tell what would be read from some data, what would be skipped, and why."""

from collections.abc import Sequence

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.config.commands import OverwriteOptions, PictureOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.inputs import InputOptions

COMMAND = Command(
    "check-data",
    __doc__,
    sections=(ReadingOptions, InputOptions, PictureOptions, OverwriteOptions),
    positional=Positional("data", "anything that --data takes"),
    examples=("photos", "photos --image-size 128 --sheet sheet.png"),
    everyday={
        "sheet": "Write a contact sheet of up to 100 images.",
        "dump": "Write every image as the model will see it.",
        "image_size": "N or HxW pixels, as for train.",
        "channels": "1, 3, or 4 to keep transparency.",
        "fit": "crop or pad images of another aspect ratio.",
        "condition": "Show each image beside its input, as for train.",
        "condition_data": "Match a folder of inputs, as for train.",
        "strict": "Fail if any file is damaged.",
    },
    left_out=("val_condition_data",),
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)

    from ddpm_trainer.commands.check_data import check_data

    check_data(
        flags.section(ReadingOptions),
        flags.section(PictureOptions),
        flags.section(InputOptions),
        overwrite=flags.section(OverwriteOptions).overwrite,
    )
