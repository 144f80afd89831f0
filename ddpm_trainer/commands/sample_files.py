"""The files that one `sample` command adds to its folder.

A file's number says only where it stands in the folder. The seed and the index that decide a picture are noted in it.
"""

import filecmp
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import make_folder
from ddpm_trainer.core.outputs import Save, next_numbers, refuse_to_replace, write_beside

_NUMBERED = re.compile(
    r"sample-(\d{6,18})(?:_mask)?\.(?:png|tif|npy|gif)", re.IGNORECASE
)  # some file systems ignore case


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
    suffix: str = ".png"

    def path_at(self, place: int) -> Path:
        name = f"sample-{self.numbers.start + place:06}{self.suffix}"
        return self.folder / self.subfolders[place % len(self.subfolders)] / name

    def paths(self) -> Iterator[Path]:
        return map(self.path_at, range(len(self.numbers)))

    def write_extra(self, name: str, save: Save) -> Path:
        """Write a file about all the samples, such as their grid. If its name is taken, it gets their first number."""
        return write_beside(self.folder / name, f"{self.numbers.start:06}", save, overwrite=self.overwrite)

    def describe(self) -> str:
        first, last = (str(self.path_at(place).relative_to(self.folder)) for place in (0, len(self.numbers) - 1))
        return first if first == last else f"{first} to {last}"

    def doubt(self) -> str | None:
        """Return a warning about what else the folder holds, once the samples are written."""
        pattern = f"sample-*[0-9]{self.suffix}"
        if self.overwrite:
            held = sum(1 for name in self.subfolders for _ in (self.folder / name).glob(pattern))
            return f"{self.folder} also holds images from before." if held > len(self.numbers) else None
        first = self.path_at(0)
        for other in sorted(first.parent.glob(pattern)) if self.numbers.start else ():
            with suppress(OSError):
                if other < first and filecmp.cmp(first, other, shallow=False):
                    return f"{first.name} repeats {other.name}. For other pictures, give another --seed."
        return None


@contextmanager
def sample_files(
    wanted: SampleFiles, others: Sequence[str], outputs: Iterable[Path], inputs: Iterable[str], distributed: Distributed
) -> Iterator[SampleFiles]:
    """Yield the same files on every process: as `wanted` if they may overwrite, and else after those in the folder.

    `others` are all the subfolders that may hold samples, and `outputs` all the files that --overwrite would replace.
    """
    folder, count = wanted.folder, len(wanted.numbers)
    with ExitStack() as held:

        def choose() -> SampleFiles:
            if not wanted.overwrite:
                return replace(wanted, numbers=held.enter_context(next_numbers(folder, _NUMBERED, count, others)))
            refuse_to_replace(outputs, overwrite=True, inputs=inputs)
            make_folder(folder)  # to fail before the slow work
            return wanted

        yield distributed.on_main(choose)
