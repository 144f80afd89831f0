"""Which images are held out. No group has images on both sides, or the held-out loss would reward memorising."""

from collections.abc import Callable

import numpy as np

from ddpm_trainer.data.groups import once
from ddpm_trainer.data.likeness.edges import Thumbnails
from ddpm_trainer.data.likeness.search import Index
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples

_HASH_RANGE = 2**32  # of the part of a label that decides
_LARGEST_GROUP = 0.25  # of the images. Holding out a larger one would cost training too much.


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
