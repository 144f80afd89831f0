"""What `check-data` tells and shows."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image

from ddpm_trainer.core.files import explaining_write_errors
from ddpm_trainer.data.store import Store

_SHOWN = 10
_LONGEST_FILE_NAME = 255  # bytes


def describe(store: Store) -> Iterator[str]:
    findings, (height, width, channels) = store.findings, store.pixels.shape[1:]
    held_out = f", {store.held_out.sum():,} of them in a held-out split" if store.held_out.any() else ""
    yield f"{len(store):,} usable images{held_out}; the model would see them at {height}x{width}x{channels}"
    sizes = Counter(f"{h}x{w}" for h, w in zip(store.heights.tolist(), store.widths.tolist(), strict=True))
    yield from _listed("Sizes (height x width)", [f"{size}: {count:,}" for size, count in sizes.most_common()], _SHOWN)
    if small := int(((store.heights < height) | (store.widths < width)).sum()):
        yield f"{small:,} are smaller than that on some side"
    counts = np.bincount(store.labels + 1, minlength=len(store.classes) + 1)
    by_class = [f"{name}: {count:,}" for name, count in zip(store.classes, counts[1:], strict=True)]
    yield from _listed("Classes", by_class)
    if by_class and counts[0]:
        yield f"{counts[0]:,} have no class"
    names = store.names()
    captions = [f"{names[row]}: {caption}" for row in range(len(store)) if (caption := store.caption(row))]
    yield from _listed("Captions", captions, _SHOWN)
    yield from _listed(
        "Duplicates (sets with the same pixels at this size)", list(_duplicates(store, names)), 5 * _SHOWN
    )
    yield from _listed("Ignored, as not images", findings.ignored, _SHOWN)
    yield from _listed("Skipped", [f"{name} {reason}" for name, reason in findings.skipped])
    yield from findings.notes


def _listed(title: str, lines: list[str], most: int | None = None) -> Iterator[str]:
    if lines:
        yield f"{title}: {len(lines):,}"
        yield from (f"  {line}" for line in lines[:most])
        if most and len(lines) > most:
            yield f"  and {len(lines) - most:,} more"


def _duplicates(store: Store, names: list[str]) -> Iterator[str]:
    alike = defaultdict(list)
    for name, pixels in zip(names, store.pixels, strict=True):
        alike[hashlib.sha256(pixels).digest()].append(name)
    for group in (group for group in alike.values() if len(group) > 1):
        yield " = ".join(group[:_SHOWN]) + (f" and {len(group) - _SHOWN:,} more" if len(group) > _SHOWN else "")


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def contact_sheet(store: Store, most: int = 100) -> Image.Image:
    """Spread evenly over the data, so that every part of it shows."""
    rows = np.linspace(0, len(store) - 1, min(most, len(store))).round().astype(int)
    columns = int(np.ceil(np.sqrt(len(rows))))
    tiles = np.pad(store.pixels[rows], ((0, -len(rows) % columns), (1, 1), (1, 1), (0, 0)))
    return _picture(rearrange(tiles, "(down across) h w c -> (down h) (across w) c", across=columns))


def dump(store: Store, folder: Path) -> None:
    for name, pixels in zip(store.names(), store.pixels, strict=True):
        path = folder / f"{name}.png"
        if len(encoded := os.fsencode(path.name)) > _LONGEST_FILE_NAME:
            path = path.with_name(f"{os.fsdecode(encoded[:200])}-{hashlib.sha256(encoded).hexdigest()[:8]}.png")
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _picture(pixels).save(path, "PNG")
