"""Keeping our own pictures out of a run's data, where they would change it and so end the run's resuming."""

from pathlib import Path

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.run_folder import RunFolder

_DATA_KEYS = ("data", "val_data", "class_data", "condition_data", "val_condition_data")


def warning_of_output_in_data(out: Path, settings: Layer) -> str | None:
    """Return a warning if pictures in the folder `out` would be read as data by a run with these settings."""
    if data := _data_that_reads(out, settings):
        return f"{out} is inside the run's data, {data}. The run cannot resume until these pictures are moved out."
    return None


def refuse_run_folder_in_data(folder: RunFolder, settings: Layer) -> None:
    """Raise if a new run would take a folder with some of its data in it. Readers pass over run folders."""
    holds_files = any(not path.name.startswith(".") for path in folder.path.glob("*"))
    if holds_files and (data := _data_that_reads(folder.path, settings)):
        raise TrainerError(
            f"The run folder cannot be the data folder or a part of it, and {folder.path} holds files of {data}. "
            "Choose another --out."
        )


def _data_that_reads(folder: Path, settings: Layer) -> Path | None:
    """Return the data folder whose reader enters `folder`, if there is one."""
    folder = folder.resolve()
    for data in (Path(settings.flat[key]).resolve() for key in _DATA_KEYS if key in settings.flat):
        on_the_way = [path for path in (folder, *folder.parents) if data in path.parents]
        if folder.is_relative_to(data) and not any(map(_is_passed_over, on_the_way)):
            return data
    return None


def _is_passed_over(path: Path) -> bool:
    folder = RunFolder(path)
    return path.name.startswith(".") or (folder.config.exists() and folder.log.exists())
