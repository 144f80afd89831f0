"""What a run remembers of its images, so that a later launch knows them again. It is a checkpoint's `images` entry.

An image is known again by its file or by its pixels. So neither a new tag in the file nor a new Pillow, which rounds
otherwise, makes it another one. It then keeps its digest and its group, and with them its place in the order and its
side of the split.
"""

import json
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.data.images.resize import digest_of
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import some_of

_FILE, _PIXELS, _DIGEST, _TWINS, _GROUP = range(5)
_UNKNOWN = -1
_MOST_NAMED = 3


class Manifest:
    """The images that an earlier launch has read, and those that this one reads.

    Each store has a role, such as "data" or "inputs", and under it int64 [images, 5]: the digests of the file and of
    the pixels, the one that the run goes by, and the labels of the twins and of the group.
    """

    def __init__(self, earlier: Mapping[str, Tensor] | None = None, *, is_a_bases: bool = False) -> None:
        """Of a base's images, keep only the digests, by which a fine-tune at another size holds the same ones out."""
        self._earlier = {role: table.numpy() for role, table in (earlier or {}).items()}
        self._is_a_bases = is_a_bases
        self.entries: dict[str, Tensor] = {}
        """What this launch's checkpoints are to hold."""

    def identified(self, store: Store, role: str, *, by_file: bool) -> Store:
        """Return the store with the digests that its images have had before. Others get their pixels' or file's."""
        own = store.file_digests if by_file else store.pixel_digests
        known = self._known(store, role)[:, _DIGEST]
        digests = np.where(known == _UNKNOWN, own, known)
        return self.note(store.known_as(digests, digests, digests), role)

    def groups(self, store: Store, role: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of each row's twins and of its group, as far as they are known, and otherwise -1."""
        known = self._known(store, role) if not self._is_a_bases else np.full((len(store), _GROUP + 1), _UNKNOWN)
        return known[:, _TWINS], known[:, _GROUP]

    def note(self, store: Store, role: str) -> Store:
        """Remember a store as it is now, and return it."""
        columns = [store.file_digests, store.pixel_digests, store.digests, store.twins, store.groups]
        self.entries[role] = torch.from_numpy(np.stack(columns, axis=1))
        return store

    def note_examples(self, examples: Examples, role: str) -> None:
        """Remember the name of each example, and a hash of all that the model is shown of it."""
        store, rows = examples.store, examples.rows
        shown = store.digests[rows] ^ (examples.input_digests(rows) >> 1) ^ partner_digests(examples)
        shown ^= np.array([*map(_hash_of, examples.classes), 0])[examples.class_ids(rows)]
        if examples.with_captions:
            shown ^= np.array([_hash_of(f"caption {caption}") for caption in examples.captions(rows)])
        self.entries[f"{role}: examples"] = torch.from_numpy(np.stack([rows, shown], axis=1))
        self.entries[f"{role}: names"] = torch.tensor(store.encoded_names)

    def describe_changes(self, role: str = "data") -> str:
        """Return a phrase that names the examples that differ from the earlier launch's, or "" if that is unknown."""
        if f"{role}: names" not in self._earlier:
            return ""
        before = _examples_in(self._earlier, role)
        now = _examples_in({key: table.numpy() for key, table in self.entries.items()}, role)
        gone, new = _without_match(before, now), _without_match(now, before)
        kinds = {"altered": gone & new, "added": new - gone, "removed": gone - new}
        found = {kind: sorted(names) for kind, names in kinds.items() if names}
        return "; ".join(f"{len(names):,} {kind}: {some_of(names, _MOST_NAMED)}" for kind, names in found.items())

    def _known(self, store: Store, role: str) -> np.ndarray:
        """Return the earlier launch's row for each image, or a row of -1."""
        known = np.full((len(store), _GROUP + 1), _UNKNOWN)
        if (table := self._earlier.get(role)) is not None:
            for column, digests in ((_PIXELS, store.pixel_digests), (_FILE, store.file_digests)):  # the file's wins
                order = table[:, column].argsort()
                rows = order[np.searchsorted(table[:, column], digests, sorter=order).clip(max=len(table) - 1)]
                is_known = table[rows, column] == digests
                known[is_known] = table[rows[is_known]]
        return known


def partner_digests(examples: Examples) -> np.ndarray:
    """Return a hash of each example's mask and further inputs, or zeros."""
    pairs, rows = examples.pairs, examples.rows
    return examples.store.partner_digests[rows] ^ (pairs.inputs.partner_digests[pairs.rows[rows]] if pairs else 0)


def _hash_of(text: str) -> int:
    return digest_of(ascii(text).encode())


def _examples_in(entries: Mapping[str, np.ndarray], role: str) -> list[tuple[str, int]]:
    names = entries[f"{role}: names"].tobytes().splitlines()
    return [(json.loads(names[row]), shown) for row, shown in entries[f"{role}: examples"].tolist()]


def _without_match(these: list[tuple[str, int]], those: list[tuple[str, int]]) -> set[str]:
    """Return the names of these examples that are not among those, under their own name or under another."""
    renamed = Counter(shown for _, shown in set(those) - set(these))
    names = set()
    for name, shown in sorted(set(these) - set(those)):
        renamed[shown] -= 1
        if renamed[shown] < 0:
            names.add(name)
    return names
