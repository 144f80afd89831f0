"""Choosing the run folder of `ddpm-trainer train`."""

import re
from pathlib import Path

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.given import FolderOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.core.locations import HUB_DATASET_PREFIX
from ddpm_trainer.storage.checkpoints import settings_of
from ddpm_trainer.storage.run_folder import RunFolder, open_checkpoint

_RESULTS = Path("results")


def choose_run_folder(request: Layers) -> Path:
    """Return --out, or else the run folder that --resume points into, or else results/<name of the data>."""
    if out := request.section(FolderOptions).out:
        return Path(out)
    data = request.section(ReadingOptions).data
    resume = request.section(LaunchOptions).resume
    if resume and not re.fullmatch(r"\d+|last|latest", resume):
        for folder in (Path(resume), Path(resume).parent):
            if RunFolder(folder).log.exists():
                return folder
        if data is None:
            loaded, _ = open_checkpoint(Path(resume))
            data = settings_of(loaded.checkpoint).section(ReadingOptions).data
    return _RESULTS / ("bundled" if data is None else _name_of(data))


def _name_of(data: str) -> str:
    """Return the name of a folder, of a file without its suffixes, or of the folder above a pattern."""
    path = Path(data.removeprefix(HUB_DATASET_PREFIX)).absolute()
    while not path.exists() and re.search(r"[*?\[{]", path.name):
        path = path.parent
    if path.name == "..":
        path = path.resolve()
    name = path.name.partition(".")[0] if path.is_file() else path.name
    return name or "data"
