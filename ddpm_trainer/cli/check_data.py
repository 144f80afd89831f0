"""Tell what would be read from some data, what would be skipped, and why."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.section import PathText, Section, check, select
from ddpm_trainer.core.console import say
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.errors import TrainerError


class PictureFlags(Section):
    """Pictures to write"""

    dump: PathText | None = None
    """A folder for every image as the model will see it, each under its own name with .png added."""
    sheet: PathText | None = None
    """A PNG file for a contact sheet of up to 100 of them."""


def run(arguments: Sequence[str]) -> None:
    sections = (ReadingOptions, PictureFlags)
    flags = check(parse("check-data", __doc__, sections, arguments, ("data", "anything that --data takes")), sections)
    reading, pictures = (select(flags, section) for section in sections)
    for path in pictures.values():
        if Path(path).resolve().is_relative_to(Path(flags["data"]).resolve()):
            raise TrainerError(f"{path} is inside the data, and would be trained on. Choose another place.")

    from ddpm_trainer.data import cache, inspection

    store = cache.open_store(flags["data"], ReadingOptions(**reading))
    for line in inspection.describe(store):
        say(line)
    if not len(store):
        raise TrainerError(f"No usable image in {Path(flags['data']).absolute()}.")
    if "dump" in pictures:
        inspection.dump(store, Path(pictures["dump"]))
    if "sheet" in pictures:
        make_folder(Path(pictures["sheet"]).parent)
        with atomic_write(Path(pictures["sheet"])) as file:
            inspection.contact_sheet(store).save(file, "PNG")
        say(f"Wrote {pictures['sheet']}")
    else:
        say("To look at them, add --sheet sheet.png")
    if store.findings.skipped and flags.get("strict"):
        raise TrainerError(f"--strict refuses the {len(store.findings.skipped)} skipped above.")
