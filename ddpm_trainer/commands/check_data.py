"""`ddpm-trainer check-data`: what would be read from some data, what would be skipped, and why."""

from pathlib import Path

from ddpm_trainer.config.commands import PictureOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.core.console import say
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.inspection import contact_sheet, describe, dump
from ddpm_trainer.errors import TrainerError


def check_data(reading: ReadingOptions, pictures: PictureOptions) -> None:
    """Print what the data holds, and write any pictures of it."""
    data = Path(str(reading.data))
    for path in filter(None, (pictures.dump, pictures.sheet)):
        if Path(path).resolve().is_relative_to(data.resolve()):
            raise TrainerError(f"{path} is inside the data, and would be trained on. Choose another place.")

    store = open_store(reading.data, reading)
    for line in describe(store):
        say(line)
    if not len(store):
        raise TrainerError(f"No usable image in {data.absolute()}.")
    if pictures.dump:
        dump(store, Path(pictures.dump))
    if pictures.sheet:
        make_folder(Path(pictures.sheet).parent)
        with atomic_write(Path(pictures.sheet)) as file:
            contact_sheet(store).save(file, "PNG")
        say(f"Wrote {pictures.sheet}")
    else:
        say("To look at them, add --sheet sheet.png")
    if store.findings.skipped and reading.strict:
        raise TrainerError(f"--strict refuses the {len(store.findings.skipped)} skipped above.")
