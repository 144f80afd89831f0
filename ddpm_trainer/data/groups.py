"""Which of a store's images belong together, and which of those groups are held out.

A group is a set of near duplicates, or the images of one patient, video or scene. It is labelled by the lowest digest
in it, so names and order make no difference. No group has images on both sides of the split, or the held-out loss
would reward memorising.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from ddpm_trainer.data.columns import Column
from ddpm_trainer.data.likeness.distance import Thumbnails
from ddpm_trainer.data.likeness.search import Index, find_twins, first_of_linked
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError

_LIKENESS_VERSION = 1  # raise it whenever the same pixels would give other twins

_HASH_RANGE = 2**32  # of the part of a label that decides
_LARGEST_GROUP = 0.25  # of the images. Holding out a larger one would cost training too much.


def twins_of(store: Store, *, keep: bool) -> np.ndarray:
    """Return for each row the label of its near duplicates. With `keep`, they are looked for only once."""
    _, rows, places = np.unique(store.pixel_digests, return_index=True, return_inverse=True)
    firsts = once(store, "twins", len(rows), lambda: find_twins(Thumbnails(store.pixels, rows)), keep=keep)
    return _lowest_digests(store, firsts.astype(np.int64)[places])


def once(store: Store, name: str, count: int, compute: Callable[[], np.ndarray], *, keep: bool) -> np.ndarray:
    """Return the result of a search, `count` whole numbers under 2^24, from the store's cache if it is to be kept."""
    if not keep:
        return compute()
    column = Column(store.folder, f"{name}-{_LIKENESS_VERSION}", (count,), chunk_rows=count)
    return np.array(column.open(lambda _: compute(), title=None))


def groups_of(store: Store, twins: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return for each row the label of its group: all that are joined to it by being twins, or by having one name."""
    firsts: dict[object, int] = {}
    keys = (*enumerate(twins.tolist()), *((row, name) for row, name in enumerate(names) if name))
    return _lowest_digests(
        store, first_of_linked(len(store), ((row, firsts.setdefault(key, row)) for row, key in keys))
    )


def names_by(store: Store, group_by: str) -> list[str]:
    """Return what --group-by says of each image, or "". It is a column if some table has one of that name."""
    cells = store.group_cells()
    return cells if any(cells) else _matches(store.names(), group_by)


def group_names(store: Store, group_by: str, warn: Callable[[str], None]) -> list[str]:
    """Return `names_by` for the data itself, where a flag that groups nothing or everything is a mistake."""
    names = names_by(store, group_by)
    if not any(names):
        raise TrainerError(
            f"--group-by {group_by} is no column of the data's tables, and as a regular expression it matches no "
            f"image's path, such as {store.names()[0]}."
        )
    if len(set(names)) == 1:
        raise TrainerError(
            f"--group-by {group_by} puts every image in the one group {names[0]}. Give a column, or a regular "
            "expression that matches what differs between groups, such as 'patient[0-9]+' or '^[^/]+'."
        )
    if missing := names.count(""):
        example = store.names()[names.index("")]
        warn(f"--group-by {group_by} gives {missing:,} image(s) no group, such as {example}. Each counts by itself.")
    return names


def _matches(paths: Sequence[str], pattern: str) -> list[str]:
    """Return the part of each path that the pattern's parentheses match, or all of the pattern if it has none."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise TrainerError(
            f"--group-by {pattern} is no column of the data's tables, and no regular expression: {error}."
        ) from error
    matches = map(expression.search, paths)
    return ["/".join(filter(None, match.groups())) or match[0] if match else "" for match in matches]


def _lowest_digests(store: Store, numbers: np.ndarray) -> np.ndarray:
    """Return for each row the lowest digest among the rows that have its number."""
    lowest = np.full(len(store), np.iinfo(np.int64).max)
    np.minimum.at(lowest, numbers, store.digests)
    return lowest[numbers]


def held_out_by_hash(labels: np.ndarray, share: float) -> np.ndarray:
    """Return which labels fall in a share. An image therefore stays on its side when others are added."""
    return labels % _HASH_RANGE < share * _HASH_RANGE


def held_out_groups(groups: np.ndarray, share: float) -> np.ndarray:
    """Return which images to hold out, from their groups' labels. A few large groups still spare one."""
    labels, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_small = sizes <= max(1, max(share, _LARGEST_GROUP) * len(groups))
    is_held_out = is_small & held_out_by_hash(labels, share)
    if not is_held_out.any() and is_small.any() and share * len(groups) >= 1:
        is_held_out[np.where(is_small, labels % _HASH_RANGE, _HASH_RANGE).argmin()] = True
    return is_held_out[places]


def share_within(groups: np.ndarray, share: float, largest: float) -> float:
    """Return `share`, or a lower one if the hash would hold out more than the `largest` share of the images."""
    hashes, most = np.sort(groups % _HASH_RANGE), int(largest * len(groups))
    return min(share, max(int(hashes[most]), int(hashes[0]) + 1) / _HASH_RANGE)


def have_twins_in(training: Examples, fingerprint: str, other: Store, *, keep: bool) -> np.ndarray:
    """Return which images of another store are the same picture as one of the examples with that fingerprint."""

    def search() -> np.ndarray:
        found = np.isin(other.pixel_digests, training.store.pixel_digests[training.rows])
        queries, _ = Index(Thumbnails(training.store.pixels, training.rows)).same_pictures(Thumbnails(other.pixels))
        found[queries.numpy()] = True
        return found

    return once(other, f"twins-in-{fingerprint}", len(other), search, keep=keep).astype(bool)


def without_leaks(store: Store, held_out: np.ndarray, leaks: np.ndarray, warn: Callable[[str], None]) -> np.ndarray:
    """Return which rows are held out, without those that belong together with a training image."""
    if (count := int((held_out & leaks).sum())) > 0:
        example = store.names()[np.flatnonzero(held_out & leaks)[0]]
        none_left = " None is left, so there is no validation." if count == held_out.sum() else ""
        warn(
            f"{count:,} of the {held_out.sum():,} held-out images, such as {example}, are left out of validation: each "
            f"is a near duplicate of a training image, or in its group.{none_left}"
        )
    return held_out & ~leaks
