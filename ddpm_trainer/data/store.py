"""Decoded images on disk: one array of pixels to map, and a small index beside it.

A store is a folder of five files:

    pixels        uint8 [n, height, width, channels]
    index         int64 [n, 6], with the columns of `_INDEX_COLUMNS`
    captions      UTF-8, end to end; the index says where each ends
    names         one JSON string to a line
    summary.json  the count, the shape, the classes and the findings
"""

import json
import os
import shutil
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.entries import Container, Findings, all_entries, count_entries
from ddpm_trainer.data.images.decode import NotAnImage, our_pillow_rules
from ddpm_trainer.data.images.resize import Resized, Target
from ddpm_trainer.data.images.workers import resize_in_parallel
from ddpm_trainer.errors import TrainerError

_INDEX_COLUMNS = ("digest", "label", "held_out", "height", "width", "caption_end")
_LABEL_COLUMN = _INDEX_COLUMNS.index("label")
_NO_LABEL = -1
_BYTES_BESIDE_AN_IMAGE = 200  # an estimate for its row of the index, its name and its caption


class Store:
    """The decoded images of one source, with their labels and captions.

    Everything large is mapped read-only, so the processes of a machine share one copy.
    """

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.classes: list[str] = summary["classes"]
        self.findings = Findings(**summary["findings"])
        self.pixels = _map(folder / "pixels", np.uint8).reshape(summary["count"], *summary["shape"])
        """uint8 [n, height, width, channels]."""
        index = _map(folder / "index", np.int64).reshape(summary["count"], len(_INDEX_COLUMNS))
        # Each is [n]. A label is a place in `classes`, or -1. The heights and widths are those before resizing.
        self.digests, self.labels, self.held_out, self.heights, self.widths, self._caption_ends = index.T
        self._captions = _map(folder / "captions", np.uint8)
        self._names = _map(folder / "names", np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    def caption(self, row: int) -> str:
        """Return one image's caption, or "" if it has none."""
        if not len(self._captions):
            return ""
        begin = self._caption_ends[row - 1] if row else 0
        end = self._caption_ends[row]
        return self._captions[begin:end].tobytes().decode()

    def names(self) -> list[str]:
        """Return the name that each image has in its source."""
        return [json.loads(line) for line in self._names.tobytes().splitlines()]


def _map(path: Path, dtype: type) -> np.ndarray:
    """Map a file read-only as a flat array."""
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def write_store(folder: Path, containers: list[Container], target: Target, findings: Findings) -> None:
    """Decode every entry into a store in `folder`. What cannot be decoded is added to `findings`."""
    _check_free_space(folder, count_entries(containers), target)
    index, found_classes = _write_images(folder, containers, target, findings)

    given_order = [name for container in containers for name in container.class_order]
    classes = _in_order(found_classes, given_order)
    places = {name: place for place, name in enumerate(classes)}
    final_labels = np.array([*(places[name] for name in found_classes), _NO_LABEL])  # -1 picks the last, and so stays
    index[:, _LABEL_COLUMN] = final_labels[index[:, _LABEL_COLUMN]]

    summary = {
        "count": len(index),
        "shape": [target.height, target.width, target.channels],
        "classes": classes,
        "findings": asdict(findings),
    }
    _write_synced(folder / "index", index.tobytes())
    _write_synced(folder / "summary.json", json.dumps(summary).encode())


def _check_free_space(folder: Path, count: int, target: Target) -> None:
    """Refuse to begin a store of `count` images that the disk cannot hold."""
    image_bytes = target.height * target.width * target.channels
    needed = count * (image_bytes + _BYTES_BESIDE_AN_IMAGE)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise TrainerError(
            f"The decoded images need {needed / 1e9:.3g} GB, and {folder.parent} has {free / 1e9:.3g} GB free. "
            "Choose another --cache-dir, or a smaller --image-size."
        )


def _write_images(
    folder: Path, containers: list[Container], target: Target, findings: Findings
) -> tuple[np.ndarray, list[str]]:
    """Write the pixels, captions and names, and return the index and the classes.

    The classes are in the order in which they were met, and the index's labels are places in that list.
    """
    index = array("q")
    class_numbers: dict[str, int] = {}
    with (
        (folder / "pixels").open("wb") as pixels,
        (folder / "captions").open("wb") as captions,
        (folder / "names").open("wb") as names,
        ProgressBar("decoding", count_entries(containers), "file") as bar,
        our_pillow_rules(),
    ):
        for entry, outcome in resize_in_parallel(all_entries(containers), target):
            if isinstance(outcome, Resized):
                pixels.write(outcome.pixels.tobytes())
                captions.write(entry.caption.encode(errors="replace"))
                names.write(json.dumps(entry.name).encode() + b"\n")
                label = _NO_LABEL if entry.label is None else class_numbers.setdefault(entry.label, len(class_numbers))
                height, width = outcome.source_size
                index.extend((outcome.digest, label, entry.held_out, height, width, captions.tell()))
            elif isinstance(outcome, NotAnImage) and not entry.expected:
                findings.ignored.append(entry.name)
            else:
                findings.skipped.append((entry.name, str(outcome)))
            bar.advance()
        for file in (pixels, captions, names):
            _sync(file)
    return np.frombuffer(index, np.int64).reshape(-1, len(_INDEX_COLUMNS)), list(class_numbers)


def _write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        _sync(file)


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _in_order(names: list[str], given_order: list[str]) -> list[str]:
    """Sort the names of classes: in the source's own order, then numbers by value, then words."""
    places = {name: place for place, name in enumerate(dict.fromkeys(given_order))}

    def sort_key(name: str) -> tuple[int, float, str]:
        place = places.get(name, len(places))
        number = int(name) if name.isdecimal() else float("inf")
        return place, number, name

    return sorted(names, key=sort_key)
