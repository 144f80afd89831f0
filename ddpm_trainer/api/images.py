"""`Images`: the command line's data, for a user's program."""

import os
from pathlib import Path
from typing import Any

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.given import checked_keywords, from_program
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.core.console import warn
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.in_memory import write_arrays
from ddpm_trainer.jobs.data import read_dataset
from ddpm_trainer.jobs.library import ReadImages


class Images:
    """Images that are decoded once into the cache, and then shuffled and augmented as a function of the step.

    `source` is anything that --data takes, a tensor [n, channels, height, width], or a Dataset of images or of
    (image, label). `settings` are the data's flags with underscores, such as `image_size=64` and `flip=True`.
    """

    def __init__(self, source: Any = None, **settings: Any) -> None:
        given = checked_keywords(settings, "Images")
        self._source = source
        suggested: dict[str, Any] = {"data": source}
        if not isinstance(source, str | os.PathLike | None):
            cache = Path(given.section(ReadingOptions).cache_dir or default_cache_dir())
            written = write_arrays(source, cache, _warn_once)
            suggested = {"data": written.folder, "image_size": written.size, "channels": written.channels}
        options = from_program(Layer.checked(suggested, (ReadingOptions,), "Images()"), given)
        self._read = ReadImages(options, read_dataset(options, DataReader(_warn_once)))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return self._read.dataset.spec.reading.shape

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes by their numbers, with `class_conditional=True`."""
        return self._read.dataset.spec.usage.classes

    def __len__(self) -> int:
        """Return the number of images that train."""
        return len(self._read.dataset.training)

    def __repr__(self) -> str:
        return f"<{self._read.dataset.describe()}>"


def _warn_once(message: str) -> None:
    """Warn on the first process only. The launch is not connected yet, since `Trainer` has its settings."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)
