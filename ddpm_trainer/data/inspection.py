"""What a set of images is like: the report and the pictures of `check-data`, and how well the images are aligned."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.data import shown_channels
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.core.images import as_channels, picture_of, to_bytes
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.data.buckets import NOTICEABLY_ENLARGED
from ddpm_trainer.data.pairs import Pairs
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples, TrainingStream
from ddpm_trainer.errors import some_of

_MOST_SHOWN = 10  # of a list that may be long
_MOST_DUPLICATE_SETS_SHOWN = 50

_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W\d_])")  # 1-2 and 12 do differ

_MOST_ON_A_SHEET = 100
_BORDER = 1  # pixel

# A file name that is too long is cut, and ends in a hash of the whole.
_LONGEST_FILE_NAME = 255  # bytes
_NAME_BYTES_KEPT = 200
_NAME_HASH_DIGITS = 8

_MOST_IMAGES = 256
_IMAGES_AT_ONCE = 16  # bounds the memory at any image size
_SIDE = 32
_MIDDLE = slice(_SIDE // 4, 3 * _SIDE // 4)  # which leaves out padding, frames and watermarks
_BLUR = 7


def describe(store: Store, buckets: Sequence[Store] = (), fit: str = "crop") -> Iterator[str]:
    """Yield the lines of a report on the data: its sizes, buckets, classes, captions, duplicates and faults."""
    height, width = store.pixels.shape[1:3]
    depth = f"{store.channels}{' bands' * store.bands}{', in 16 bits' * (store.bits == 16)}"
    held_out = f", {store.held_out.sum():,} of them in a held-out split" if store.held_out.any() else ""
    how = "in buckets of about" if buckets else "at"
    yield f"{len(store):,} usable images{held_out}; the model would see them {how} {width}x{height}x{depth}"
    if held_out:
        yield "--val-split holds out another split, and --no-splits none."
    yield from _describe_sizes(store)
    yield from _describe_buckets(buckets, fit) if buckets else _count_small_images(store)
    yield from _describe_classes(store)

    names = store.names()
    captions = [f"{name}: {caption}" for row, name in enumerate(names) if (caption := store.caption(row))]
    yield from _listed("Captions", captions, _MOST_SHOWN)
    yield from _describe_groups(store, names)

    findings = store.findings
    yield from _listed("Ignored, as not images", findings.ignored, _MOST_SHOWN)
    yield from _listed("Skipped", [f"{name} {reason}" for name, reason in findings.skipped])
    yield from findings.notes
    yield from near_twins(store.classes)


def describe_pairs(pairs: Pairs) -> Iterator[str]:
    """Yield the lines of a report on how the images were matched with their inputs."""
    channels = " + ".join(str(form.channels) for form in pairs.forms)
    yield f"{pairs.is_paired.sum():,} pairs, with inputs of {channels} channel(s)"
    yield from _listed("Skipped, as in no pair", pairs.faults)
    yield from pairs.notes


def near_twins(classes: Iterable[str]) -> Iterator[str]:
    """Yield a sentence if some classes differ only in letter case, width, spacing or a closing full stop."""
    by_essence = defaultdict(list)
    for name in classes:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:!")
        by_essence[_BETWEEN_LETTERS.sub("", folded)].append(name)
    if twins := [" = ".join(map(repr, names)) for names in by_essence.values() if len(names) > 1]:
        yield (
            f"Some labels differ only in letter case, spacing or punctuation: {some_of(twins)}. "
            "They are separate classes; spell them alike to merge them."
        )


def _describe_sizes(store: Store) -> Iterator[str]:
    """Yield the commonest sizes of the sources."""
    sizes = Counter(zip(store.heights.tolist(), store.widths.tolist(), strict=True))
    lines = [f"{width}x{height}: {count:,}" for (height, width), count in sizes.most_common()]
    yield from _listed("Sizes (width x height)", lines, _MOST_SHOWN)


def _describe_buckets(buckets: Sequence[Store], fit: str) -> Iterator[str]:
    def line(bucket: Store) -> str:
        height, width = bucket.pixels.shape[1:3]
        enlarged = np.count_nonzero(bucket.scales(fit) > NOTICEABLY_ENLARGED)
        return f"{width}x{height}: {len(bucket):,}" + (f", of which {enlarged:,} enlarged" if enlarged else "")

    yield from _listed("Buckets (width x height)", list(map(line, buckets)))


def _count_small_images(store: Store) -> Iterator[str]:
    target_height, target_width = store.pixels.shape[1:3]
    is_smaller = (store.heights < target_height) | (store.widths < target_width)
    if is_smaller.any():
        yield f"{int(is_smaller.sum()):,} are smaller than that on some side; --resize-filter nearest suits pixel art"


def _describe_classes(store: Store) -> Iterator[str]:
    """Yield the number of images in each class, and in none."""
    unlabelled, *counts = np.bincount(store.labels + 1, minlength=len(store.classes) + 1)  # no class is -1
    lines = [f"{name}: {count:,}" for name, count in zip(store.classes, counts, strict=True)]
    yield from _listed("Classes", lines)
    if store.classes and unlabelled:
        yield f"{unlabelled:,} have no class"


def _listed(title: str, lines: list[str], most: int | None = None) -> Iterator[str]:
    """Yield a title with the number of lines, and up to `most` of them, indented. No lines give nothing."""
    if not lines:
        return
    yield f"{title}: {len(lines):,}"
    for line in lines[:most]:
        yield f"  {line}"
    if most and len(lines) > most:
        yield f"  and {len(lines) - most:,} more"


def _describe_groups(store: Store, names: list[str]) -> Iterator[str]:
    """Yield the sets of exact and of near duplicates, and how many groups these and any --group-by leave."""
    exact = [_named(rows, names, " = ") for rows in _sets(store.pixel_digests)]
    yield from _listed("Duplicates (sets with the same pixels at this size)", exact, _MOST_DUPLICATE_SETS_SHOWN)
    near = [_named(rows, names, " ~ ") for rows in _sets(store.twins) if len(set(store.pixel_digests[rows])) > 1]
    yield from _listed("Near duplicates (sets that show the same picture)", near, _MOST_DUPLICATE_SETS_SHOWN)

    sizes = np.unique(store.groups, return_counts=True)[1]
    if len(sizes) < len(store):
        yield (
            f"The images fall into {len(sizes):,} groups, the largest of {sizes.max():,}. A group stays on one side of "
            "the split, and counts as one picture for privacy."
        )
    is_held_out = store.held_out.astype(bool)
    if leaks := np.isin(store.groups[is_held_out], store.groups[~is_held_out]).sum():
        yield f"{leaks:,} of the held-out images are in a group with a training image, and are left out of validation."


def _sets(labels: np.ndarray) -> list[list[int]]:
    """Return the rows of each label that several have, the largest set first."""
    rows = defaultdict(list)
    for row, label in enumerate(labels.tolist()):
        rows[label].append(row)
    return sorted((alike for alike in rows.values() if len(alike) > 1), key=len, reverse=True)


def _named(rows: list[int], names: list[str], separator: str) -> str:
    return some_of([names[row] for row in rows], _MOST_SHOWN, separator)


class Shown:
    """The usable images of a store in the source's order, each with any inputs on its left and mask on its right."""

    def __init__(self, store: Store, inputs: InputOptions | None, pairs: Pairs | None) -> None:
        usable = store.has_partners & (pairs.is_paired if pairs else True)
        self._examples = Examples(store, usable, (), with_captions=False, inputs=inputs, pairs=pairs)
        self._indices = self._examples.rows.argsort()

    def __len__(self) -> int:
        return len(self._indices)

    def names(self) -> list[str]:
        names = self._examples.store.names()
        return [names[row] for row in self._examples.rows[self._indices]]

    def pixels(self, place: int) -> np.ndarray:
        """Return uint8 [height, width, channels], with all of its pictures side by side."""
        batch = self._examples.batch(self._indices[[place]], place, range(1), 1, torch.device("cpu"))
        store, inputs, parts = self._examples.store, self._examples.inputs, []
        if inputs and (given := batch.condition.input_images) is not None:
            for part, form in zip(given.split([form.channels for form in inputs.forms], 1), inputs.forms, strict=True):
                parts.append(part[:, : shown_channels(form.channels, bands=form.bands)])
        parts += [batch.images[:, : store.pixels.shape[3]], *batch.images[:, store.channels :].unsqueeze(2).unbind(1)]
        channels = max(images.shape[1] for images in parts)
        joined = torch.cat([as_channels(images, channels) for images in parts], dim=3)
        return rearrange(to_bytes(joined), "1 c h w -> h w c").numpy()


def contact_sheet(parts: Sequence[Shown]) -> Image.Image:
    """Return a grid of some images, spread evenly over the data so that every part of it shows.

    Where the parts differ in size, as buckets do, each image is in the middle of a tile that would hold any.
    """
    everything = [(shown, place) for shown in parts for place in range(len(shown))]
    count = min(_MOST_ON_A_SHEET, len(everything))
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
    return path.with_name(f"{start}-{hash_of_bytes([encoded], _NAME_HASH_DIGITS)}.png")


def alignment(stream: TrainingStream) -> float:
    """Return the alignment of a few hundred of a set's images."""
    count = min(_MOST_IMAGES, len(stream.examples.independent))
    blocks = [range(first, min(count, first + _IMAGES_AT_ONCE)) for first in range(0, count, _IMAGES_AT_ONCE)]
    return alignment_of(stream.read_unique(block).images for block in blocks)


def alignment_of(batches: Iterable[Tensor]) -> float:
    """Return the share of the detail in the middle of [n, channels, height, width] images that their mean has too.

    It is about 1 if all are the same, and about 0 if their detail is unrelated. The pixels' range does not matter.
    """
    details = torch.cat([_detail(images) for images in batches])
    energy = float(details.square().mean())
    by_chance = 1 / len(details)
    return float(details.mean(0).square().mean()) / energy - by_chance if energy else 0.0


def _detail(images: Tensor) -> Tensor:
    """Return the middle of small grey copies, less their blur."""
    grey = F.adaptive_avg_pool2d(images.mean(1, keepdim=True), _SIDE)
    return (grey - F.avg_pool2d(grey, _BLUR, stride=1, padding=_BLUR // 2))[..., _MIDDLE, _MIDDLE]
