"""The habits of captioning that other trainers have set: trigger words, their marks, and shuffled tags."""

import re
from typing import NamedTuple

import torch

from ddpm_trainer.config.conditioning import TextOptions
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation

PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
"""ai-toolkit's mark for where the trigger word goes."""
_BARS = "|||"  # kohya's mark after the tags that stay first, and before any that stay last


class Caption(NamedTuple):
    """A caption without its marks, and how many of its tags those have fixed at either end."""

    plain: str
    first: int = 0
    last: int = 0

    def shuffled(self, kept: int, key: int) -> str:
        """Return it with its tags in an order that depends on the key alone. At least `kept` stay at the front."""
        tags = _tags_of(self.plain)
        first = max(kept, self.first)
        end = max(first, len(tags) - self.last)
        rest = tags[first:end]
        order = permutation(int(child_keys(torch.tensor(key), int(Purpose.CAPTION))), len(rest))
        return ", ".join([*tags[:first], *(rest[index] for index in order), *tags[end:]])


def choices_of(stored: str, spec: TextOptions) -> list[Caption]:
    """Return the captions that an image trains with. Under --caption-lines random, the store has one to a line."""
    lines = [spec.instance_prompt] if spec.instance_prompt else stored.split("\n")
    return [_with_trigger(with_marks_read(line, spec), spec.trigger_word) for line in lines]


def with_marks_read(text: str, spec: TextOptions) -> Caption:
    """Return a caption or a prompt with the trigger word in its place, and without bars."""
    if not spec.caption_marks:
        return Caption(text)
    if word := spec.trigger_word:
        text = PLACEHOLDER.sub(lambda _: word, text)
    if _BARS not in text:
        return Caption(text)
    first, middle, *after = map(_tags_of, text.split(_BARS))
    last = [tag for tags in after for tag in tags]
    return Caption(", ".join([*first, *middle, *last]), len(first), len(last))


def _with_trigger(caption: Caption, trigger: str | None) -> Caption:
    """Return the caption with the trigger as its first tag, unless it has the trigger already."""
    if trigger is None or re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption.plain, re.IGNORECASE):
        return caption
    first = caption.first and caption.first + len(_tags_of(trigger))
    return Caption(f"{trigger}, {caption.plain}" if caption.plain else trigger, first, caption.last)


def _tags_of(text: str) -> list[str]:
    return [tag.strip() for tag in text.split(",") if tag.strip()]
