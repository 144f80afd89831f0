"""Finding the user's own mask of each image."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ddpm_trainer.config.data import NO_METADATA, ReadingOptions
from ddpm_trainer.config.inputs import WHITE
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.images.masks import doubt_about
from ddpm_trainer.data.images.resize import Cut
from ddpm_trainer.data.pairs import Identify, frames_that_differ, partners_of
from ddpm_trainer.data.sources.names import stem_of
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.views import NO_PARTNER, Joined
from ddpm_trainer.errors import TrainerError

_NUMBERED = re.compile(r"(.+)[-_ ]\d+")
_MASKS_JUDGED = 200

Tell = Callable[[Sequence[str], Sequence[str]], None]
"""Takes a phrase for each file that is left out, and notes."""


def with_masks(
    images: Store, reading: ReadingOptions, cut: Cut, tell: Tell, identify: Identify, *, keep: bool
) -> Store:
    """Return the images with their masks as one more channel. 1_mask_2 beside 1_mask is a part of that."""
    place = reading.mask_data or reading.data
    are_beside = Path(place or "").resolve() == Path(reading.data or "").resolve()
    of_masks = (reading if are_beside else reading.for_other_images().but(metadata=NO_METADATA)).but(
        data=place,
        use_images="masks" if are_beside else "all",
        splits=False,
        image_size=images.pixels.shape[1:3],
        **{"channels": 1, "bits": 8, "bands": False, "condition_column": None, "group_by": None},
    )
    open_masks = partial(open_store, place, of_masks, cut=replace(cut, is_mask=True), keep=keep)
    masks = open_masks()
    names = masks.names()
    faults = [
        f"the mask {name} {why}" for name, why in masks.findings.skipped if (name, why) not in images.findings.skipped
    ]

    pair = partial(partners_of, images.names(), places=(reading.data, place), role="mask")
    groups = _in_groups(names)
    found, unpaired, rule = pair([names[rows[0]] for rows in groups])
    if len(groups) < len(names):  # 1_2 is no part of 1 if it has an image of its own
        groups = _in_groups(names, apart=set(pair(names, rule=rule)[0].tolist()))
        found, unpaired, _ = pair([names[rows[0]] for rows in groups], rule=rule)
    if (found == NO_PARTNER).all():
        cause = f": {faults[0]}" if faults else ". Name each like its image, as 1_mask.png, or give --mask-data"
        raise TrainerError(f"No image has a mask in {place or 'the bundled data'}{cause}.")

    widest = max(map(len, groups))
    rows = np.array([np.resize(group, widest) for group in groups])[found]
    rows[found == NO_PARTNER] = NO_PARTNER
    frames = {name: size for column in rows.T for name, size in frames_that_differ(images, masks, column, cut).items()}
    notes = [f"Each image is paired with its mask by their names: {rule}."]
    if frames:
        masks = open_masks(frames=frames)
        notes.append(f"{len(frames):,} mask(s) are stretched to the size of their image, such as {next(iter(frames))}.")
    tell(faults + unpaired, notes + _doubts(masks))
    return Joined(images, [(identify(masks, "masks"), rows)])


def _in_groups(names: Sequence[str], apart: Collection[int] = ()) -> list[list[int]]:
    """Return the place of each mask, and after it those of its numbered parts."""
    stems, groups = list(map(stem_of, names)), defaultdict(list)
    known = set(stems)
    for row, stem in sorted(enumerate(stems), key=lambda each: len(each[1])):
        numbered = _NUMBERED.fullmatch(stem)
        groups[numbered[1] if numbered and numbered[1] in known and row not in apart else stem].append(row)
    return list(groups.values())


def _doubts(masks: Store) -> list[str]:
    """Return a sentence if most masks mark nearly nothing or nearly everything. Healthy scans have empty ones."""
    rows = range(0, len(masks), math.ceil(len(masks) / _MASKS_JUDGED))
    rows_with_marks = [row for row in rows if masks.values[row].any()] or rows
    # Reducing has given the thin parts shades, which are no sign of a photograph.
    doubts = {row: doubt_about(WHITE * (masks.values[row] > 0)) for row in rows_with_marks}
    doubted = [row for row, doubt in doubts.items() if doubt]
    if 2 * len(doubted) <= len(doubts):
        return []
    return [f"Check the masks. Like most of them, {masks.names()[doubted[0]]} {doubts[doubted[0]]}."]
