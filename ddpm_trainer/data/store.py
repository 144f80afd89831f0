"""Decoded images on disk: one array of pixels to map, and a small index beside it."""

import json
import os
import shutil
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.entries import Container, Findings
from ddpm_trainer.data.images.decode import NotAnImage, our_pillow_rules
from ddpm_trainer.data.images.resize import Resized, Target
from ddpm_trainer.data.images.workers import resize_in_parallel
from ddpm_trainer.errors import TrainerError

_INDEX = ("digest", "label", "held_out", "height", "width", "caption_end")


class Store:
    """Everything large is mapped read-only, so the processes of a machine share one copy."""

    def __init__(self, folder: Path) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        self.classes: list[str] = summary["classes"]
        self.findings = Findings(**summary["findings"])
        self.pixels = _map(folder / "pixels", np.uint8).reshape(summary["count"], *summary["shape"])
        """[n, height, width, channels]."""
        index = _map(folder / "index", np.int64).reshape(summary["count"], len(_INDEX))
        self.digests, self.labels, self.held_out, self.heights, self.widths, self._caption_ends = index.T
        self._captions, self._names = _map(folder / "captions", np.uint8), _map(folder / "names", np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    def caption(self, row: int) -> str:
        if not len(self._captions):
            return ""
        return self._captions[self._caption_ends[row - 1] if row else 0 : self._caption_ends[row]].tobytes().decode()

    def names(self) -> list[str]:
        return [json.loads(line) for line in self._names.tobytes().splitlines()]


def _map(path: Path, kind: type) -> np.ndarray:
    return np.asarray(np.memmap(path, kind, "r")) if path.stat().st_size else np.empty(0, kind)


def write_store(folder: Path, parts: list[Container], target: Target, findings: Findings) -> None:
    count, image_bytes = sum(part.count for part in parts), target.height * target.width * target.channels
    needed, free = count * (image_bytes + 200), shutil.disk_usage(folder).free
    if needed > free:
        raise TrainerError(
            f"The decoded images need {needed / 1e9:.3g} GB, and {folder.parent} has {free / 1e9:.3g} GB free. "
            "Choose another --cache-dir, or a smaller --image-size."
        )
    index = array("q")
    numbers: dict[str | None, int] = {None: -1}
    with (
        (folder / "pixels").open("wb") as pixels,
        (folder / "captions").open("wb") as captions,
        (folder / "names").open("wb") as names,
        ProgressBar("decoding", count, "file") as bar,
        our_pillow_rules(),
    ):
        for entry, outcome in resize_in_parallel((entry for part in parts for entry in part.entries()), target):
            if isinstance(outcome, Resized):
                pixels.write(outcome.pixels.tobytes())
                captions.write(entry.caption.encode(errors="replace"))
                names.write(json.dumps(entry.name).encode() + b"\n")
                label = numbers.setdefault(entry.label, len(numbers) - 1)
                index.extend((outcome.digest, label, entry.held_out, *outcome.source_size, captions.tell()))
            elif isinstance(outcome, NotAnImage) and not entry.expected:
                findings.ignored.append(entry.name)
            else:
                findings.skipped.append((entry.name, str(outcome)))
            bar.advance()
        for file in (pixels, captions, names):
            _sync(file)

    rows = np.frombuffer(index, np.int64).reshape(-1, len(_INDEX))
    found = [name for name in numbers if name is not None]
    classes = _in_order(found, [name for part in parts for name in part.class_order])
    places = {name: place for place, name in enumerate(classes)}
    rows[:, 1] = np.array([*(places[name] for name in found), -1])[rows[:, 1]]
    shape = [target.height, target.width, target.channels]
    summary = {"count": len(rows), "shape": shape, "classes": classes, "findings": asdict(findings)}
    for name, content in (("index", rows.tobytes()), ("summary.json", json.dumps(summary).encode())):
        with (folder / name).open("wb") as file:
            file.write(content)
            _sync(file)


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _in_order(names: list[str], given_order: list[str]) -> list[str]:
    """The source's own order, then numbers by value, then words."""
    places = {name: place for place, name in enumerate(dict.fromkeys(given_order))}
    return sorted(
        names, key=lambda name: (places.get(name, len(places)), int(name) if name.isdecimal() else float("inf"), name)
    )
