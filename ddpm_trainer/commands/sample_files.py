"""The files that one `sample` command adds to its folder.

A file's number says only where it stands in the folder. The seed and the index that decide a picture are noted in it.
"""

import filecmp
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import make_folder
from ddpm_trainer.core.outputs import Save, next_numbers, refuse_to_replace, write_beside

_NUMBERED = re.compile(r"sample-(\d{6,18})\.png", re.IGNORECASE)  # some file systems ignore case


def as_png(picture: Image.Image, **notes: object) -> Save:
    """Return how to write a picture, with a text chunk for each of the notes that has a value."""
    text = PngInfo()
    for key, value in {"Software": "ddpm-trainer", **notes}.items():
        if value is not None:
            text.add_text(key, str(value))
    return partial(picture.save, format="PNG", pnginfo=text)


@dataclass(frozen=True)
class SampleFiles:
    """Where one command's samples go. A place counts among those, from 0."""

    folder: Path
    numbers: range
    overwrite: bool
    subfolders: Sequence[str] = ("",)
    """These take turns."""

    def path_at(self, place: int) -> Path:
        return (
            self.folder / self.subfolders[place % len(self.subfolders)] / f"sample-{self.numbers.start + place:06}.png"
        )

    def write_extra(self, name: str, save: Save) -> Path:
        """Write a file about all the samples, such as their grid. If its name is taken, it gets their first number."""
        return write_beside(self.folder / name, f"{self.numbers.start:06}", save, overwrite=self.overwrite)

    def describe(self) -> str:
        first, last = (str(self.path_at(place).relative_to(self.folder)) for place in (0, len(self.numbers) - 1))
        return first if first == last else f"{first} to {last}"

    def doubt(self) -> str | None:
        """Return a warning about what else the folder holds, once the samples are written."""
        if self.overwrite:
            has_more = self.path_at(len(self.numbers)).exists()
            return f"{self.folder} also holds higher-numbered images from before." if has_more else None
        first = self.path_at(0)
        for other in sorted(first.parent.glob("sample-*.png")) if self.numbers.start else ():
            with suppress(OSError):
                if other < first and filecmp.cmp(first, other, shallow=False):
                    return f"{first.name} repeats {other.name}. For other pictures, give another --seed."
        return None


@contextmanager
def sample_files(
    wanted: SampleFiles, others: Sequence[str], extras: Iterable[str], inputs: Iterable[str], distributed: Distributed
) -> Iterator[SampleFiles]:
    """Yield the same files on every process: as `wanted` if they may overwrite, and else after those in the folder.

    `others` are all the subfolders that may hold samples.
    """
    folder, count = wanted.folder, len(wanted.numbers)
    with ExitStack() as held:

        def choose() -> SampleFiles:
            if not wanted.overwrite:
                return replace(wanted, numbers=held.enter_context(next_numbers(folder, _NUMBERED, count, others)))
            outputs = chain(map(wanted.path_at, range(count)), (folder / name for name in extras))
            refuse_to_replace(outputs, overwrite=True, inputs=inputs)
            make_folder(folder)  # to fail before the slow work
            return wanted

        yield distributed.on_main(choose)
