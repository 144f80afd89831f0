"""Where in each image the loss counts: what its -masklabel file marks, or else where it is opaque."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.inputs import WHITE
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.columns import Column
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.entries import Unusable
from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.images.masks import marked_in
from ddpm_trainer.errors import TrainerError

_SUFFIX = "-masklabel"  # OneTrainer's
_MOST_SKEW = 0.02  # between the aspect ratios of an image and its mask


class LossMasks:
    """The masks of some data. It is read once more, with every picture and its transparency, and so is cut alike."""

    def __init__(self, reading: ReadingOptions, reader: DataReader) -> None:
        everything = reading.but(channels=4, use_images="all", strict=False, value_range=None)
        quiet = DataReader(lambda _: None, reader.keep_cache, buckets=reader.buckets)
        self._store = store = quiet.examples(str(reading.data), everything).store
        self._in_buckets = bool(reader.buckets)
        self._names = store.names()
        self._rows = {name: row for row, name in enumerate(self._names)}
        self._by_stem = {_stem_of(name): row for name, row in self._rows.items()}
        self._damaged = {_stem_of(name): f"{name} {reason}" for name, reason in store.findings.skipped}

    def fingerprint(self, names: Sequence[str]) -> str:
        """Return a hash of the masks of these images."""
        return hash_of([int(self._store.pixel_digests[self._row_for(name)]) for name in names])

    def of(self, names: Sequence[str], size: Size) -> np.ndarray:
        """Return [n, height, width] in 0..1 for these images, all of which train at that size."""

        def compute(rows: range) -> np.ndarray:
            return np.stack([self._mask_of(names[row], size) for row in rows]) / WHITE

        column = Column(self._store.folder, f"masks-{hash_of((names, size))}", (len(names), *size), chunk_rows=16)
        return column.open(compute, None)

    def _row_for(self, name: str) -> int:
        """Return the row of an image's mask file, or without one its own."""
        stem = _stem_of(name) + _SUFFIX
        if stem in self._damaged:
            raise TrainerError(f"--loss-mask cannot read the mask of {name}: {self._damaged[stem]}.")
        return self._by_stem.get(stem, self._rows[name])

    def _mask_of(self, name: str, size: Size) -> np.ndarray:
        store, row, own = self._store, self._row_for(name), self._rows[name]
        pixels = store.whole(row) if self._in_buckets else store.pixels[row]
        if row == own:
            return pixels[..., 3]
        skew = store.heights[row] * store.widths[own] / (store.widths[row] * store.heights[own])
        if abs(skew - 1) > _MOST_SKEW or pixels.shape[:2] != size:
            raise TrainerError(f"The mask {self._names[row]} does not have the shape of its image.")
        try:
            return marked_in(pixels[..., :3] * (pixels[..., 3:] > 0))  # padding is transparent
        except Unusable as error:
            raise TrainerError(f"The mask {self._names[row]} {error}.") from error


def check_masks(masks: Sequence[np.ndarray], names: Sequence[str], warn: Callable[[str], None]) -> None:
    """Refuse masks of which none leaves anything out, and name those that leave out nothing or everything."""
    covered = np.array([mask.mean() for of_bucket in masks for mask in of_bucket])
    if (covered == 1).all():
        raise TrainerError(f"--loss-mask finds no transparency, and no file such as {_stem_of(names[0])}{_SUFFIX}.png.")
    for share, fault in ((1, "have no mask, and count whole"), (0, "have an empty mask")):
        if len(found := np.flatnonzero(covered == share)):
            warn(f"{len(found):,} image(s) {fault}, such as {names[found[0]]}.")


def _stem_of(name: str) -> str:
    return str(PurePosixPath(name).with_suffix("")).lower()
