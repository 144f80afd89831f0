"""The inputs of a store's images: finding them, and what they show that sampling must know to read one alike.

Pairs are matched by name, and never by order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from ddpm_trainer.config.data import NO_METADATA, ImageOptions, ReadingOptions
from ddpm_trainer.config.inputs import WHITE, InputForm, InputOptions, Task
from ddpm_trainer.data.building import NEARLY_BLACK, NEARLY_BLACK_NOTE
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.images.label_maps import flat_share
from ddpm_trainer.data.images.resize import Cut
from ddpm_trainer.data.sources.companions import COMPANIONS_NOTE
from ddpm_trainer.data.sources.names import stem_of
from ddpm_trainer.data.sources.partners import SAME_PATH, Rule, match, one_each
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.views import NO_PARTNER, Joined
from ddpm_trainer.errors import TrainerError, some_of

Identify = Callable[[Store, str], Store]
"""Gives a store the digests that a run knows it by, under a name for its role."""

_LEAST_FLAT_SHARE = 0.25  # of maps that have been reduced; photographs have far less
_LEAST_GROWTH = 1.2  # of an image's side over its input's; less is a matter of cropping
_SAME_SHAPE_WITHIN = 0.02  # of the aspect ratio
_NARROWEST_USUAL_HALF = 0.55  # width over height; half of a square is narrower
_UNPAIRED_FOLDERS = {"traina", "trainb"}  # CycleGAN's


@dataclass(frozen=True)
class Pairs:
    """The inputs of a store's images."""

    inputs: Store
    rows: np.ndarray
    """For each row of the images, that of its input, or NO_PARTNER."""
    faults: list[str]
    """A phrase for each file that is in no pair, and why."""
    notes: list[str]
    rule: Rule
    """By which the names were matched."""
    forms: list[InputForm]
    """Of each kind of input, in the order of their channels."""

    @property
    def is_paired(self) -> np.ndarray:
        return self.rows != NO_PARTNER


def open_pairs(
    images: Store, reading: ReadingOptions, options: InputOptions, identify: Identify, *, keep: bool
) -> Pairs:
    """Return the inputs of the images that `reading` gave, each brought to its image's frame."""
    places = [options.condition_data, *(options.more_condition_data or ())]
    known: list[InputForm | None] = [*options.forms] if options.condition_channels else [None] * len(places)
    if len(known) != len(places):
        raise TrainerError(f"This model takes {len(known)} input(s) for each image. --more-condition-data adds one.")
    first, *more = (
        _open_inputs(images, reading if not number else reading.but(pair_names=None), options, place, form, keep=keep)
        for number, (place, form) in enumerate(zip(places, known, strict=True))
    )
    inputs = identify(first.inputs, "inputs")
    if not more:
        return replace(first, inputs=inputs)

    partners = []
    for number, pairs in enumerate(more, start=2):
        rows = np.full((len(inputs), 1), NO_PARTNER)
        rows[first.rows[first.is_paired], 0] = pairs.rows[first.is_paired]
        partners.append((identify(pairs.inputs, f"inputs {number}"), rows))
    every = [first, *more]
    is_paired = np.all([pairs.is_paired for pairs in every], axis=0)
    if not is_paired.any():
        raise TrainerError("No image has all of its inputs.")
    return Pairs(
        Joined(inputs, partners),
        np.where(is_paired, first.rows, NO_PARTNER),
        [f"{fault} in {place}" for pairs, place in zip(every, places, strict=True) for fault in pairs.faults],
        [note for pairs in every for note in pairs.notes],
        first.rule,
        [pairs.forms[0] for pairs in every],
    )


def _open_inputs(
    images: Store,
    reading: ReadingOptions,
    options: InputOptions,
    place: str | None,
    form: InputForm | None,
    *,
    keep: bool,
) -> Pairs:
    """Return one kind of input. It has any `form` of a base's inputs, or of the training set's."""
    if place and Path(place).resolve() == Path(reading.data or "").resolve():
        raise TrainerError("--condition-data must be other images than --data.")
    of_inputs = _reading_of_inputs(images, reading, options, place, form)
    cut = replace(cut_of_images(reading, options), half=options.halves[1])
    open_inputs = partial(open_store, of_inputs.data, of_inputs, cut=cut, keep=keep)

    inputs = open_inputs()
    if form and form.ranges and form.ranges != inputs.value_ranges:
        open_inputs = partial(open_inputs, value_ranges=form.ranges)
        inputs = open_inputs()
    damaged = inputs.findings.skipped
    if place:
        stored = Rule(*reading.pair_names) if reading.pair_names else None
        rows, faults, rule = partners_of(images.names(), inputs.names(), (reading.data, place), "input", stored)
    else:
        (rows, faults), rule, asked_for = _as_listed(images, inputs), SAME_PATH, set(images.input_names())
        damaged = [(name, why) for name, why in damaged if name in asked_for]
    if (rows == NO_PARTNER).all():
        raise TrainerError(_no_pairs_message(images, inputs, of_inputs))

    notes = [f"Each image is paired with its input by their names: {rule}."] if rule != SAME_PATH else []
    notes += [f"Of the inputs: {note}" for note in inputs.findings.notes if _is_news(note, images)]
    notes += _doubts(images, reading, options)
    if frames := frames_that_differ(images, inputs, rows, cut):
        inputs = open_inputs(frames=frames)
        notes.append(
            f"{len(frames):,} input(s) are stretched to the size of their image, such as {next(iter(frames))}."
        )
    faults = [f"the input {name} {why}" for name, why in damaged] + faults
    return Pairs(inputs, rows, faults, notes, rule, [form or _form_of(inputs, _white_of(inputs))])


def _form_of(store: Store, white: int = WHITE) -> InputForm:
    return InputForm(
        channels=store.channels, bits=store.bits, bands=store.bands, white=white, ranges=store.value_ranges
    )


def _white_of(inputs: Store) -> int:
    """Return the byte that is to count as white: the highest class, if the inputs are maps of class numbers.

    Such maps often have 255 for what is in no class, which then counts as one more.
    """
    if inputs.bits > 8:  # their range is the set's own
        return WHITE
    is_present, flatness = np.zeros(WHITE + 1, bool), 0.0  # that of the grey ones
    for pixels in inputs.values:
        is_present[pixels] = True
        flatness += flat_share(pixels) / len(inputs) if (pixels == pixels[..., :1]).all() else 0
        if is_present[WHITE - 1]:
            return WHITE
    levels = np.flatnonzero(is_present[:WHITE])
    if not levels.any() or (levels[-1] >= NEARLY_BLACK and flatness < _LEAST_FLAT_SHARE):
        return WHITE
    step = np.diff(levels).min(initial=levels[-1])
    return int(min(WHITE, levels[-1] + step * is_present[WHITE]))


def cut_of_images(reading: ReadingOptions, options: InputOptions | None) -> Cut:
    """Return what is kept of each file of --data."""
    return Cut(options.halves[0] if options else None, bool(reading.crops), reading.largest_side)


def spares_colour(options: InputOptions | None) -> bool:
    """Return whether even a little colour counts: it is what is learnt, or it may be a rare class of a label map."""
    return options is not None and options.task in (Task.PAIRS, Task.COLOUR)


def reading_with_inputs(reading: ReadingOptions, options: InputOptions | None) -> ReadingOptions:
    """Return how --data is read. Of a pair, the image may be the label map, so it too keeps its colours by default."""
    if options and options.task is Task.PAIRS and "resize_filter" not in reading.given_keys():
        return reading.but(resize_filter="auto")
    return reading


def _reading_of_inputs(
    images: Store, reading: ReadingOptions, options: InputOptions, place: str | None, form: InputForm | None
) -> ReadingOptions:
    update: dict[str, object] = {key: form and getattr(form, key) for key in ("channels", "bits", "bands")}
    update |= {"image_size": images.pixels.shape[1:3], "resize_filter": options.condition_filter}
    update |= {"condition_column": None, "group_by": None}
    if place:
        reading = reading.for_other_images()
        update |= {"data": place, "metadata": NO_METADATA, "use_images": "all", "splits": False}
        update |= {"image_column": None, "label_column": None, "caption_column": None}
    elif reading.condition_column:
        update |= {"image_column": reading.condition_column, "use_images": "listed"}
    return reading.model_copy(update=update)


def partners_of(
    images: Sequence[str],
    partners: Sequence[str],
    places: tuple[str | None, str | None],
    role: str,
    rule: Rule | None = None,
) -> tuple[np.ndarray, list[str], Rule]:
    """Return the place of each image's partner, a phrase for each file that is in no pair, and the names' rule."""
    readings = product(_readings(images, places[0]), _readings(partners, places[1]))
    ours, theirs = max(readings, key=lambda sides: len(set(map(stem_of, sides[0])) & set(map(stem_of, sides[1]))))
    matching = match(ours, theirs, rule)
    chosen, faults = one_each(matching, images, partners, role)
    return np.array([NO_PARTNER if place is None else place for place in chosen], int), faults, matching.rule


def _readings(names: Sequence[str], place: str | None) -> list[Sequence[str]]:
    """Return the ways to read these paths. An archive of a folder may have that folder's name in front."""
    tops = {name.partition("/")[:2] for name in names}
    is_archive_of_a_folder = Path(place or "").is_file() and len(tops) == 1 and "/" in tops.pop()
    return [names, [name.partition("/")[2] for name in names]] if is_archive_of_a_folder else [names]


def _as_listed(images: Store, inputs: Store) -> tuple[np.ndarray, list[str]]:
    """Return the row of the input that each image's entry names, and a phrase for each image that has none."""
    by_name = defaultdict(list)
    for row, name in enumerate(inputs.names()):
        by_name[name].append(row)
    fits = [by_name.get(name, []) for name in images.input_names()]
    faults = [
        f"{name} is ambiguous: several inputs have one name" if rows else f"{name} has no input"
        for name, rows in zip(images.names(), fits, strict=True)
        if len(rows) != 1
    ]
    return np.array([rows[0] if len(rows) == 1 else NO_PARTNER for rows in fits]), faults


def _no_pairs_message(images: Store, inputs: Store, of_inputs: ReadingOptions) -> str:
    if not len(inputs):
        causes = [" ".join(fault) for fault in inputs.findings.skipped[:1]]
        return f"No usable input image in {of_inputs.data}{': ' if causes else ''}{some_of(causes)}."
    return (
        f"No image has an input: the images are named like {images.names()[0]}, and the inputs like "
        f"{inputs.names()[0]}. Pairs are matched by their paths, which may differ by a word for their "
        "role, and never by order."
    )


def frames_that_differ(images: Store, inputs: Store, rows: np.ndarray, cut: Cut) -> dict[str, tuple[int, int]]:
    """Return the height and width of each input's image, where the two would not be cut alike as they are."""
    names = inputs.names()
    frames = {}
    for row in np.flatnonzero(rows != NO_PARTNER):
        height, width = int(images.heights[row]), int(images.widths[row])
        its_height, its_width = inputs.heights[rows[row]], inputs.widths[rows[row]]
        has_other_shape = abs(its_height * width / (its_width * height) - 1) > _SAME_SHAPE_WITHIN
        if has_other_shape or (cut.whole and (height, width) != (its_height, its_width)):
            frames[names[rows[row]]] = (height, width)
    return frames


def _is_news(note: str, images: Store) -> bool:
    return note not in images.findings.notes and not note.startswith(NEARLY_BLACK_NOTE) and COMPANIONS_NOTE not in note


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
    if options.task is Task.COLOUR and (images.channels != 3 or images.bands):
        raise TrainerError(
            f"--condition grayscale learns colours, and needs images of 3 channels, not {images.channels}."
        )
    inputs = pairs.inputs if pairs else images
    first, *more = forms = pairs.forms if pairs else [_form_of(images)]
    growth = _growth(images, pairs)
    found = {
        "condition_channels": 1 if options.task is Task.COLOUR else sum(each.channels for each in forms),
        "condition_white": first.white,
        "condition_ranges": first.ranges,
        "more_input_forms": tuple(more) or None,
        "condition_growth": round(growth, 3) if growth >= _LEAST_GROWTH else 1.0,
        "condition_scale": growth if form.crops else float(inputs.scales(form.fit).min()),
    }
    found = {key: value for key, value in found.items() if getattr(options, key) is None}
    return options.model_copy(update=found | {"condition_bits": first.bits, "condition_bands": first.bands})


def _growth(images: Store, pairs: Pairs | None) -> float:
    """Return the usual height of an image over that of its input."""
    if pairs is None:
        return 1.0
    return float(np.median(images.heights[pairs.is_paired] / pairs.inputs.heights[pairs.rows[pairs.is_paired]]))
