"""What `check-data` tells."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ddpm_trainer.data.buckets import NOTICEABLY_ENLARGED, scales_of
from ddpm_trainer.data.entries import some_of
from ddpm_trainer.data.pairs import Pairs
from ddpm_trainer.data.store import Store

_MOST_SHOWN = 10  # of a list that may be long
_MOST_DUPLICATE_SETS_SHOWN = 50

_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W\d_])")  # 1-2 and 12 do differ


def describe(store: Store, buckets: Sequence[Store] = (), fit: str = "crop") -> Iterator[str]:
    """Yield the lines of a report on the data: its sizes, buckets, classes, captions, duplicates and faults."""
    height, width, channels = store.pixels.shape[1:]
    held_out = f", {store.held_out.sum():,} of them in a held-out split" if store.held_out.any() else ""
    how = "in buckets of about" if buckets else "at"
    yield f"{len(store):,} usable images{held_out}; the model would see them {how} {height}x{width}x{channels}"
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
    yield f"{pairs.is_paired.sum():,} pairs, with inputs of {pairs.inputs.pixels.shape[3]} channel(s)"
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
    lines = [f"{height}x{width}: {count:,}" for (height, width), count in sizes.most_common()]
    yield from _listed("Sizes (height x width)", lines, _MOST_SHOWN)


def _describe_buckets(buckets: Sequence[Store], fit: str) -> Iterator[str]:
    def line(bucket: Store) -> str:
        height, width = bucket.pixels.shape[1:3]
        enlarged = np.count_nonzero(scales_of(bucket, fit) > NOTICEABLY_ENLARGED)
        return f"{height}x{width}: {len(bucket):,}" + (f", of which {enlarged:,} enlarged" if enlarged else "")

    yield from _listed("Buckets (height x width)", list(map(line, buckets)))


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
    more = f" and {len(rows) - _MOST_SHOWN:,} more" if len(rows) > _MOST_SHOWN else ""
    return separator.join(names[row] for row in rows[:_MOST_SHOWN]) + more
