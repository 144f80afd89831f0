"""The inputs of a store's images: finding them, and what they show that sampling must know to read one alike.

Pairs are matched by name, and never by order.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from ddpm_trainer.config.data import NO_METADATA, ImageOptions, ReadingOptions
from ddpm_trainer.config.inputs import WHITE, InputOptions, Task
from ddpm_trainer.data.building import NEARLY_BLACK, NEARLY_BLACK_NOTE
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.images.resize import Cut
from ddpm_trainer.data.sources.names import match_key, stem_of
from ddpm_trainer.data.store import Store
from ddpm_trainer.errors import TrainerError, some_of

NO_INPUT = -1

_SAME_SHAPE_WITHIN = 0.02  # of the aspect ratio
_NARROWEST_USUAL_HALF = 0.55  # width over height; half of a square is narrower
_UNPAIRED_FOLDERS = {"traina", "trainb"}  # CycleGAN's


@dataclass(frozen=True)
class Pairs:
    """The inputs of a store's images."""

    inputs: Store
    rows: np.ndarray
    """For each row of the images, that of its input, or NO_INPUT."""
    faults: list[str]
    """A phrase for each file that is in no pair, and why."""
    notes: list[str]

    @property
    def is_paired(self) -> np.ndarray:
        return self.rows != NO_INPUT

    def white(self) -> int:
        """Return the byte that is to count as white: the highest class, if the inputs are maps of class numbers.

        Such maps often have 255 for what is in no class, which then counts as one more.
        """
        highest_class, has_255 = 0, False
        for pixels in self.inputs.pixels:
            highest_class = max(highest_class, int(pixels.max(initial=0, where=pixels < WHITE)))
            has_255 = has_255 or bool(pixels.max() == WHITE)
            if highest_class >= NEARLY_BLACK:
                return WHITE
        return highest_class + has_255 if highest_class else WHITE


def open_pairs(images: Store, reading: ReadingOptions, options: InputOptions, *, keep: bool) -> Pairs:
    """Return the inputs of the images that `reading` gave, each brought to its image's frame."""
    if options.condition_data and Path(options.condition_data).resolve() == Path(reading.data or "").resolve():
        raise TrainerError("--condition-data must be other images than --data.")
    of_inputs = _reading_of_inputs(images, reading, options)
    cut = replace(cut_of_images(reading, options), half=options.halves[1])
    open_inputs = partial(open_store, of_inputs.data, of_inputs, cut=cut, keep=keep)

    inputs = open_inputs()
    if options.condition_ranges and options.condition_ranges != inputs.value_ranges:  # a base's, or the training set's
        open_inputs = partial(open_inputs, value_ranges=options.condition_ranges)
        inputs = open_inputs()
    rows, faults = _match(images, inputs, (reading.data, options.condition_data) if options.condition_data else None)
    if (rows == NO_INPUT).all():
        raise TrainerError(_no_pairs_message(images, inputs, of_inputs))
    notes = [f"Of the inputs: {note}" for note in inputs.findings.notes if _is_news(note, images)]
    notes += _doubts(images, reading, options)

    if frames := _frames_that_differ(images, inputs, rows, exactly=cut.whole):
        inputs = open_inputs(frames=frames)
        notes.append(
            f"{len(frames):,} input(s) are stretched to the size of their image, such as {next(iter(frames))}."
        )
    return Pairs(inputs, rows, faults, notes)


def cut_of_images(reading: ReadingOptions, options: InputOptions | None) -> Cut:
    """Return what is kept of each file of --data."""
    return Cut(options.halves[0] if options else None, bool(reading.crops), reading.largest_side)


def reading_with_inputs(reading: ReadingOptions, options: InputOptions | None) -> ReadingOptions:
    """Return how --data is read. Of a pair, the image may be the label map, so it too keeps its colours by default."""
    if options and options.task is Task.PAIRS and "resize_filter" not in reading.given_keys():
        return reading.but(resize_filter="auto")
    return reading


def _reading_of_inputs(images: Store, reading: ReadingOptions, options: InputOptions) -> ReadingOptions:
    update = {
        "image_size": images.pixels.shape[1:3],
        "channels": options.condition_channels,
        "resize_filter": options.condition_filter,
        "condition_column": None,
        "group_by": None,
    }
    if options.condition_data:
        reading = reading.for_other_images()
        update |= {"data": options.condition_data, "metadata": NO_METADATA, "use_images": "all", "splits": False}
        update |= {"image_column": None, "label_column": None, "caption_column": None}
    elif reading.condition_column:
        update |= {"image_column": reading.condition_column, "use_images": "listed"}
    return reading.model_copy(update=update)


def _match(images: Store, inputs: Store, places: tuple[str | None, str] | None) -> tuple[np.ndarray, list[str]]:
    """Return the row of each image's input, and a phrase for each file that is in no pair.

    `places` are those of the two, if they differ. In one place, each image's entry names its input.
    """
    by_stem = places is not None
    image_names, input_names = images.names(), inputs.names()
    wanted, offered = images.input_names(), input_names
    if places:
        readings = product(_stems(image_names, places[0]), _stems(input_names, places[1]))
        wanted, offered = max(readings, key=lambda sides: len(set(sides[0]) & set(sides[1])))
    images_by_key, inputs_by_key = _rows_by_key(wanted), _rows_by_key(offered)

    rows = np.full(len(images), NO_INPUT)
    faults = []
    for key, image_rows in images_by_key.items():
        input_rows = inputs_by_key.get(key, [])
        own = [image_names[row] for row in image_rows]
        if not input_rows:
            faults += [f"{name} has no input" for name in own]
        elif len(input_rows) > 1:
            rivals = " and ".join(input_names[row] for row in input_rows)
            faults.append(f"{own[0]} is ambiguous: the inputs {rivals} both fit it")
        elif by_stem and len(own) > 1:  # a table may give several images one input, and says so
            faults.append(f"the input {input_names[input_rows[0]]} is ambiguous: {' and '.join(own)} both fit it")
        else:
            rows[image_rows] = input_rows[0]

    if by_stem:
        unwanted = (name for name, key in zip(input_names, offered, strict=True) if key not in images_by_key)
        faults += [f"the input {name} has no image" for name in unwanted]
    asked_for = set(wanted)
    damaged = [(name, why) for name, why in inputs.findings.skipped if by_stem or name in asked_for]
    return rows, [f"the input {name} {why}" for name, why in damaged] + faults


def _stems(names: Sequence[str], place: str | None) -> list[list[str]]:
    """Return the ways to read these paths without their suffixes. An archive of a folder may have its name in front."""
    stems = [match_key(stem_of(name)) for name in names]
    tops = {stem.partition("/")[:2] for stem in stems}
    is_archive_of_a_folder = Path(place or "").is_file() and len(tops) == 1 and "/" in tops.pop()
    return [stems, [stem.partition("/")[2] for stem in stems]] if is_archive_of_a_folder else [stems]


def _rows_by_key(keys: Sequence[str]) -> Mapping[str, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _no_pairs_message(images: Store, inputs: Store, of_inputs: ReadingOptions) -> str:
    if not len(inputs):
        causes = [" ".join(fault) for fault in inputs.findings.skipped[:1]]
        return f"No usable input image in {of_inputs.data}{': ' if causes else ''}{some_of(causes)}."
    return (
        f"No image has an input: the images are named like {images.names()[0]}, and the inputs like "
        f"{inputs.names()[0]}. Pairs are matched by their paths without the suffix, and never by order."
    )


def _frames_that_differ(images: Store, inputs: Store, rows: np.ndarray, *, exactly: bool) -> dict[str, tuple[int, int]]:
    """Return the height and width of each input's image, where the two would not be cut alike as they are."""
    names = inputs.names()
    frames = {}
    for row in np.flatnonzero(rows != NO_INPUT):
        height, width = int(images.heights[row]), int(images.widths[row])
        its_height, its_width = inputs.heights[rows[row]], inputs.widths[rows[row]]
        has_other_shape = abs(its_height * width / (its_width * height) - 1) > _SAME_SHAPE_WITHIN
        if has_other_shape or (exactly and (height, width) != (its_height, its_width)):
            frames[names[rows[row]]] = (height, width)
    return frames


def _is_news(note: str, images: Store) -> bool:
    return note not in images.findings.notes and not note.startswith(NEARLY_BLACK_NOTE)


def _doubts(images: Store, reading: ReadingOptions, options: InputOptions) -> list[str]:
    """Return a sentence for each sign that the data are no pairs at all."""
    doubts = []
    if options.halves[0] and np.median(images.widths / images.heights) < _NARROWEST_USUAL_HALF:
        doubts.append("The halves are much taller than wide. Check that each file is two pictures side by side.")
    if {Path(place or "").name.lower() for place in (reading.data, options.condition_data)} == _UNPAIRED_FOLDERS:
        doubts.append("Folders named trainA and trainB usually hold unrelated pictures. Check that these are pairs.")
    return doubts


def settle_inputs(options: InputOptions, images: Store, pairs: Pairs | None, form: ImageOptions) -> InputOptions:
    """Return the options with what the data shows. What a stored run has found stays."""
    channels = images.pixels.shape[3]
    if options.task is Task.COLOUR and channels != 3:
        raise TrainerError(f"--condition grayscale learns colours, and needs images of 3 channels, not {channels}.")
    inputs = pairs.inputs if pairs else images
    found = {
        "condition_channels": 1 if options.task is Task.COLOUR else inputs.pixels.shape[3],
        "condition_white": pairs.white() if pairs else WHITE,
        "condition_ranges": inputs.value_ranges,
        "condition_scale": _scale_of_crops(images, pairs) if form.crops else float(inputs.scales(form.fit).min()),
    }
    return options.model_copy(update={key: value for key, value in found.items() if getattr(options, key) is None})


def _scale_of_crops(images: Store, pairs: Pairs | None) -> float:
    """Return the usual factor by which an input was brought to the size of its image."""
    if pairs is None:
        return 1.0
    return float(np.median(images.heights[pairs.is_paired] / pairs.inputs.heights[pairs.rows[pairs.is_paired]]))
