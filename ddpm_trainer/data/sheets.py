"""What `check-data` shows: a contact sheet, or every image as the model would see it."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.core.images import as_channels, picture_of, to_bytes
from ddpm_trainer.data.pairs import Pairs
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples

_BORDER = 1  # pixel

# A file name that is too long is cut, and ends in a hash of the whole.
_LONGEST_FILE_NAME = 255  # bytes
_NAME_BYTES_KEPT = 200
_NAME_HASH_DIGITS = 8


class Shown:
    """The usable images of a store in the source's order, each with any input on its left."""

    def __init__(self, store: Store, inputs: InputOptions | None, pairs: Pairs | None) -> None:
        usable = pairs.is_paired if pairs else np.ones(len(store), bool)
        self._examples = Examples(store, usable, (), with_captions=False, inputs=inputs, pairs=pairs)
        self._indices = self._examples.rows.argsort()

    def __len__(self) -> int:
        return len(self._indices)

    def names(self) -> list[str]:
        names = self._examples.store.names()
        return [names[row] for row in self._examples.rows[self._indices]]

    def pixels(self, place: int) -> np.ndarray:
        """Return uint8 [height, width, channels], which is twice as wide with an input."""
        batch = self._examples.batch(self._indices[[place]], place, range(1), 1, torch.device("cpu"))
        parts = [images for images in (batch.condition.input_images, batch.images) if images is not None]
        channels = max(images.shape[1] for images in parts)
        joined = torch.cat([as_channels(images, channels) for images in parts], dim=3)
        return rearrange(to_bytes(joined), "1 c h w -> h w c").numpy()


def contact_sheet(parts: Sequence[Shown], most: int = 100) -> Image.Image:
    """Return a grid of up to `most` images, spread evenly over the data so that every part of it shows.

    Where the parts differ in size, as buckets do, each image is in the middle of a tile that would hold any.
    """
    everything = [(shown, place) for shown in parts for place in range(len(shown))]
    count = min(most, len(everything))
    chosen = [everything[index] for index in np.linspace(0, len(everything) - 1, count).round().astype(int)]
    images = [shown.pixels(place) for shown, place in chosen]
    columns = int(np.ceil(np.sqrt(count)))
    blank_tiles = -count % columns  # which fill the last line of the grid
    height, width, channels = np.max([image.shape for image in images], axis=0)
    tiles = np.zeros((count + blank_tiles, height + 2 * _BORDER, width + 2 * _BORDER, channels), np.uint8)
    for tile, image in zip(tiles, images, strict=False):
        top, left = (np.array(tile.shape[:2]) - image.shape[:2]) // 2
        tile[top : top + image.shape[0], left : left + image.shape[1]] = image
    return picture_of(rearrange(tiles, "(down across) h w c -> (down h) (across w) c", across=columns))


def dump_paths(names: Iterable[str], folder: Path) -> list[Path]:
    """Return a PNG file in `folder` for each image, under its own name. An archive may hold one name several times."""
    seen: Counter[str] = Counter()
    paths = []
    for name in names:
        seen[name.casefold()] += 1  # some file systems ignore case
        repeats = seen[name.casefold()]
        paths.append(_shortened(folder / (f"{name}.png" if repeats == 1 else f"{name}-{repeats}.png")))
    return paths


def _shortened(path: Path) -> Path:
    """Return the path of a PNG file with a name that file systems accept."""
    encoded = os.fsencode(path.name)
    if len(encoded) <= _LONGEST_FILE_NAME:
        return path
    start = os.fsdecode(encoded[:_NAME_BYTES_KEPT])
    digest = hashlib.sha256(encoded).hexdigest()[:_NAME_HASH_DIGITS]
    return path.with_name(f"{start}-{digest}.png")
