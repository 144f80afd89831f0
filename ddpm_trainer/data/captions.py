"""The habits of people who caption images for Stable Diffusion: trigger words, shuffled tags and 10_name folders."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

import torch

from ddpm_trainer.core.randomness import Purpose, child_keys, permutation
from ddpm_trainer.errors import TrainerError

_MOST_REPEATS = 1000


class RepeatFolder(NamedTuple):
    """What the name of a folder such as 10_name says."""

    repeats: int
    caption: str


def repeat_folder_of(name: str) -> RepeatFolder | None:
    """Return the innermost such folder on an image's path, if there is one."""
    for folder in reversed(PurePosixPath(name).parent.parts):
        if match := re.fullmatch(r"([0-9]+)_(.*)", folder):
            return RepeatFolder(int(match[1]), match[2].strip())
    return None


def checked_repeats(name: str) -> RepeatFolder:
    """Return what an image's folders say of it. Outside such a folder, it is seen once."""
    folder = repeat_folder_of(name) or RepeatFolder(1, "")
    if not 1 <= folder.repeats <= _MOST_REPEATS:
        raise TrainerError(
            f"--folder-repeats would show {name} {folder.repeats:,} times an epoch, and takes 1 to {_MOST_REPEATS:,}. "
            "Rename its folder."
        )
    return folder


def with_trigger(caption: str, trigger: str | None) -> str:
    """Return the caption with the trigger as its first tag, unless it has the trigger already."""
    if trigger is None or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.IGNORECASE):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def shuffle_tags(caption: str, kept: int, key: int) -> str:
    """Return the caption with all but the first `kept` of its tags in an order that depends on the key alone."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    rest = tags[kept:]
    order = permutation(int(child_keys(torch.tensor(key), int(Purpose.CAPTION))), len(rest))
    return ", ".join([*tags[:kept], *(rest[index] for index in order)])
