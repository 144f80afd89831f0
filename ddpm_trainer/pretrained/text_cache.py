"""The embeddings of texts on disk, each in a file of its own length and precision."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from safetensors.torch import load_file, save

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import atomic_write, explaining_write_errors
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.stored import read_header

Embed = Callable[[str], Condition]
"""Gives what the denoiser reads of one text, as one row."""


class TextCache:
    """Texts that have been encoded once. A stop loses none, and another caption costs only its own encoding."""

    def __init__(self, folder: Path | None, name_of: Callable[[str], str]) -> None:
        """Keep them in the folder, or without one only while this lives. `name_of` hashes all that one depends on."""
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            folder = Path(self._temporary.name)
        self._folder = folder
        self._name_of = name_of
        self._paths: dict[str, Path] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __contains__(self, text: str) -> bool:
        return text in self._paths

    def __getitem__(self, text: str) -> Condition:
        fields: dict[str, Any] = load_file(self._paths[text])
        return Condition(**fields)

    def add(self, texts: Iterable[str], encoder: AbstractContextManager[Embed]) -> None:
        """Encode the texts that have no file yet. Only if there are any is `encoder` entered.

        Of the processes that start together, the first encodes and the rest find it done.
        """
        paths = {text: self._folder / self._name_of(text) for text in texts if text not in self}
        if not all(map(_is_whole, paths.values())):
            with explaining_write_errors(self._folder):
                self._folder.mkdir(exist_ok=True)
                with FileLock(self._folder / "lock"):
                    if missing := {text: path for text, path in paths.items() if not _is_whole(path)}:
                        _encode(missing, encoder)
        self._paths |= paths

    def stand_in(self, text: str, others: Iterable[str]) -> None:
        """Let one text's embeddings serve for others, as is enough for a dry run."""
        self._paths |= dict.fromkeys(others, self._paths[text])


def _is_whole(path: Path) -> bool:
    with suppress(TrainerError):
        return bool(read_header(path).shapes)
    return False


def _encode(paths: dict[str, Path], encoder: AbstractContextManager[Embed]) -> None:
    with encoder as embed, ProgressBar("encoding text", len(paths), "text") as bar:
        for text, path in paths.items():  # one at a time, so that no other affects its rounding
            fields = {name: each.cpu().contiguous() for name, each in embed(text)._asdict().items() if each is not None}
            with atomic_write(path) as file:
                file.write(save(fields))
            bar.advance(1)
