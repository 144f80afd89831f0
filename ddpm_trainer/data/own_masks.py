"""Finding the user's own mask of each image."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ddpm_trainer.config.data import NO_METADATA, ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.images.resize import Cut
from ddpm_trainer.data.joined import NO_PARTNER, Joined
from ddpm_trainer.data.pairs import Identify, frames_that_differ, partners_of
from ddpm_trainer.data.sources.names import stem_of
from ddpm_trainer.data.store import Store
from ddpm_trainer.errors import TrainerError

_NUMBERED = re.compile(r"(.+)[-_ ]\d+")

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

    stems, parts = set(map(stem_of, names)), defaultdict(list)
    for row, stem in enumerate(map(stem_of, names)):
        numbered = _NUMBERED.fullmatch(stem)
        parts[numbered[1] if numbered and numbered[1] in stems else stem].append(row)
    groups = list(parts.values())
    found, unpaired, rule = partners_of(
        images.names(), [names[rows[0]] for rows in groups], (reading.data, place), "mask"
    )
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
    tell(faults + unpaired, notes)
    return Joined(images, [(identify(masks, "masks"), rows)])
