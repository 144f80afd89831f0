"""Writing a store: decoding every entry, and noting what that shows about the data."""

import copy
import json
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.data.entries import Container, Entry, Findings, NotDecoded, all_entries, count_entries
from ddpm_trainer.data.images.decode import ForeignFormat, NotAnImage, our_pillow_rules
from ddpm_trainer.data.images.resize import Resized, Target, digest_of
from ddpm_trainer.data.images.value_ranges import OutOfRange, Range
from ddpm_trainer.data.images.workers import Outcome, resize_in_parallel
from ddpm_trainer.data.private_cache import check_free_space
from ddpm_trainer.data.store import INDEX_COLUMNS

NEARLY_BLACK = 32  # of 255
NEARLY_BLACK_NOTE = "Every image is nearly black"

_LABEL_COLUMN = INDEX_COLUMNS.index("label")
_NO_LABEL = -1
_BYTES_BESIDE_AN_IMAGE = 200  # an estimate for its row of the index, its name and its caption
_WHOLES_MEASURED = 20  # before their room is estimated


def write_store(
    folder: Path, containers: list[Container], target: Target, spec: SourceOptions, findings: Findings
) -> None:
    """Decode every entry into a store in `folder`. What cannot be decoded is added to `findings`."""
    image_bytes = target.height * target.width * target.channels * target.bits // 8 + _BYTES_BESIDE_AN_IMAGE
    check_free_space(folder, count_entries(containers) * image_bytes, "--image-size")
    before = findings.snapshot()
    decoding = _Pass(target, spec, findings)
    index, found_classes = decoding.write(folder, containers)
    if decoding.used_other_ranges():  # the set's range is known only once every file has been seen
        findings.restore(before)
        decoding = _Pass(replace(target, ranges=decoding.ranges), spec, findings)
        index, found_classes = decoding.write(folder, containers)
    decoding.tell()

    given_order = [name for container in containers for name in container.class_order]
    classes = _in_order(found_classes, given_order)
    places = {name: place for place, name in enumerate(classes)}
    final_labels = np.array([*(places[name] for name in found_classes), _NO_LABEL])  # -1 picks the last, and so stays
    index[:, _LABEL_COLUMN] = final_labels[index[:, _LABEL_COLUMN]]

    summary = {
        "count": len(index),
        "shape": [target.height, target.width, target.channels],
        "bits": target.bits,
        "bands": target.bands,
        "own_form": decoding.own_form,
        "classes": classes,
        "value_ranges": {kind: ends for kind, ends in decoding.ranges.settled().items() if ends},
        "findings": findings.summary(),
    }
    for name, content in (("index", index.tobytes()), ("summary.json", json.dumps(summary).encode())):
        with _synced(folder / name) as file:
            file.write(content)


def decoding_some(containers: list[Container], most: int) -> list[Container]:
    """Return the containers with the content of only about `most` image files, spread evenly. Arrays are cheap."""
    stride = math.ceil(count_entries(containers) / most)

    def thinned(place: int, entry: Entry) -> Entry:
        is_spared = place % stride and entry.expected and isinstance(entry.content, Path | bytes)
        return entry._replace(content=NotDecoded()) if is_spared else entry

    return [container.with_each(thinned) for container in containers] if stride > 1 else containers


class _Pass:
    """One pass of decoding, and what it has seen."""

    def __init__(self, target: Target, spec: SourceOptions, findings: Findings) -> None:
        self._target = target
        self._spec = spec
        self._findings = findings
        self.ranges = copy.deepcopy(target.ranges)
        """Those of the target, with the values of the files that this pass has met."""
        self._ranges_used: set[tuple[str, Range | None]] = set()
        self._brightest = -1
        self._latest = np.zeros((target.height, target.width, target.channels), f"uint{target.bits}")
        self._own_forms: Counter[tuple[str, str, float, float]] = Counter()
        self._in_colour: list[str] = []
        self._count = 0

    @property
    def own_form(self) -> dict[str, object] | None:
        """The commonest form of the files that are no ordinary pictures."""
        commonest = self._own_forms.most_common(1)
        return dict(zip(("suffix", "dtype", "black", "white"), commonest[0][0], strict=True)) if commonest else None

    def write(self, folder: Path, containers: list[Container]) -> tuple[np.ndarray, list[str]]:
        """Write the pixels, captions and names, and return the index and the classes.

        The classes are in the order in which they were met, and the index's labels are places in that list.
        """
        index = array("q")
        numbers: dict[str, int] = {}
        count = count_entries(containers)
        with ExitStack() as opened, ProgressBar("decoding", count, "file") as bar, our_pillow_rules():
            pixels, wholes, captions, names, input_names, group_cells = (
                opened.enter_context(_synced(folder / name))
                for name in ("pixels", "wholes", "captions", "names", "input_names", "group_cells")
            )
            for place, (entry, outcome) in enumerate(resize_in_parallel(all_entries(containers), self._target)):
                if place == _WHOLES_MEASURED:
                    remedy = "--image-size" if self._target.cut.buckets else "--largest-side"
                    check_free_space(folder, wholes.tell() / place * (count - place), remedy)
                if image := self._image_of(entry, outcome):
                    whole = np.empty((0, 0)) if image.whole is None else image.whole
                    pixels.write(image.pixels.tobytes())
                    wholes.write(whole.tobytes())
                    captions.write(self._encoded_caption(entry))
                    names.write(_line_of(entry.name))
                    if self._spec.condition_column:
                        input_names.write(_line_of(entry.name if entry.input_name is None else entry.input_name))
                    if self._spec.group_by:
                        group_cells.write(_line_of(entry.group))
                    label = _NO_LABEL if entry.label is None else numbers.setdefault(entry.label, len(numbers))
                    sizes = (*image.source_size, captions.tell(), *whole.shape[:2])
                    index.extend((image.digest, _pixel_digest(outcome, image), label, entry.held_out, *sizes))
                if image or entry.expected:
                    bar.advance()
        return np.frombuffer(index, np.int64).reshape(-1, len(INDEX_COLUMNS)), list(numbers)

    def used_other_ranges(self) -> bool:
        """Return whether some file was scaled otherwise than the whole set calls for."""
        return not self._ranges_used <= self.ranges.settled().items()

    def tell(self) -> None:
        """Add the notes about the set as a whole."""
        self._findings.notes += self.ranges.notes()
        if 0 < len(self._in_colour) < self._count / 2:
            self._findings.notes.append(
                f"The set is read as grey, and {len(self._in_colour):,} image(s) lose their colour, such as "
                f"{self._in_colour[0]}. --channels 3 keeps it."
            )
        if 0 <= self._brightest < NEARLY_BLACK:
            self._findings.notes.append(
                f"{NEARLY_BLACK_NOTE}: the brightest pixel is {self._brightest} of 255. If they are masks or "
                "raw measurements, scale them; --value-range does so for arrays and for files of over 8 bits."
            )

    def _image_of(self, entry: Entry, outcome: Outcome) -> Resized | None:
        """Return the image to store for an entry, or None after recording why there is none."""
        if isinstance(outcome, NotDecoded):
            what = "image(s) are only counted in this dry run, so the numbers here are estimates"
            self._findings.tally(what, entry.name, "`ddpm-trainer check-data` decodes all, and caches them.")
            digest = digest_of(ascii(entry.name).encode())
            whole = self._latest if self._target.cut.whole or self._target.cut.buckets else None
            return Resized(self._latest, digest, (self._target.height, self._target.width), whole=whole)

        extent = outcome.args[0] if isinstance(outcome, OutOfRange) else getattr(outcome, "extent", None)
        if extent:
            self._ranges_used.add((extent.kind, self._target.ranges.range_or_none(extent)))
            self.ranges.add(extent)

        if isinstance(outcome, Resized):
            self._notice(entry, outcome)
            return outcome
        if isinstance(outcome, ForeignFormat) and not entry.expected:
            kind, way_on = outcome.args
            self._findings.tally(f"{kind} file(s) are not read", entry.name, f"To go on, {way_on}.")
        elif isinstance(outcome, NotAnImage) and not entry.expected:
            self._findings.ignored.append(entry.name)
        else:
            self._findings.skipped.append((entry.name, str(outcome)))
        return None

    def _notice(self, entry: Entry, image: Resized) -> None:
        self._latest = image.pixels
        self._count += 1
        if self._brightest < NEARLY_BLACK:
            self._brightest = max(self._brightest, int(image.pixels.max()) >> (self._target.bits - 8))
        if image.own_form:
            self._own_forms[image.own_form] += 1
        if image.lost_colour:
            self._in_colour.append(entry.name)
        if image.kept_colours:
            what = "image(s) are taken for label maps, and are resized with no new colours"
            self._findings.tally(what, entry.name, "--condition-filter and --resize-filter overrule.")
        is_enlarged = image.whole is not None and len(image.whole) > image.source_size[0]
        if is_enlarged and self._target.cut.whole and not entry.frame:
            what = "image(s) are smaller than a crop, and are enlarged"
            self._findings.tally(what, entry.name, "A smaller --image-size avoids that.")
        if image.lost_transparency:
            what = f"image(s) have transparency, which is dropped for the background {self._target.background}"
            advice = "--channels 4 keeps it, --bands reads it as a fourth band, and --background chooses the colour."
            self._findings.tally(what, entry.name, advice)

    def _encoded_caption(self, entry: Entry) -> bytes:
        encoded = encode_text(entry.caption)
        if encoded.decode() != entry.caption:
            self._findings.tally("image(s) have half of a character in their caption, which becomes ?", entry.name)
        return encoded


def _pixel_digest(outcome: Outcome, image: Resized) -> int:
    """Return a hash of all that the model may see of an image. One that a dry run only counts keeps its name's."""
    if isinstance(outcome, NotDecoded):
        return image.digest
    return digest_of((image.pixels if image.whole is None else image.whole).tobytes())


def _line_of(name: str) -> bytes:
    return json.dumps(name).encode() + b"\n"


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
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
