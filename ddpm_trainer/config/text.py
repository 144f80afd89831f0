"""Settings of conditioning on text: captions, the text encoder and DreamBooth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, PathText, Section, flag
from ddpm_trainer.errors import TrainerError

Prompts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

PREVIEW_PROMPTS = 4
"""How many of the data's captions get a row in the grids by default."""


class TextOptions(Section):
    """Text-to-image fine-tuning"""

    train_text_encoder: Annotated[bool, FIXED] = False
    """Train the text encoder too, as the parameter group "text"."""
    instance_prompt: Annotated[str | None, FIXED] = None
    """DreamBooth: one prompt for every image, in place of captions."""
    class_data: PathText | None = None
    """DreamBooth: images of the subject's kind, for prior preservation."""
    class_fingerprint: Annotated[str | None, Field(title="the images of --class-data"), FIXED, DERIVED] = None
    class_prompt: Annotated[str | None, FIXED] = None
    """DreamBooth: the prompt for those."""
    prior_weight: Annotated[NonNegativeFloat, FIXED] = 1.0
    """DreamBooth: the factor on their loss."""
    preview_prompts: Prompts | None = None
    """A prompt for a row of the grids; may be repeated. Default: from the data."""

    def with_previews_from(self, captions: Sequence[str]) -> "TextOptions":
        """Return these options with the first few different captions as the grids' prompts, unless they have some."""
        different = list(dict.fromkeys(filter(None, captions)))
        return self.model_copy(update={"preview_prompts": self.preview_prompts or different[:PREVIEW_PROMPTS]})


@dataclass(frozen=True)
class PriorSpec:
    """DreamBooth's prior preservation."""

    class_data: str | None
    """None in an export, which holds no path of the machine that trained it."""
    class_fingerprint: str
    class_prompt: str
    weight: float


@dataclass(frozen=True)
class TextSpec:
    """Conditioning on text."""

    train_text_encoder: bool
    instance_prompt: str | None
    prior: PriorSpec | None
    preview_prompts: tuple[str, ...]


def resolve_text(options: TextOptions, *, takes_prompts: bool) -> TextSpec | None:
    if not takes_prompts:
        if stray := [key for key in options.given_keys() if getattr(options, key) is not False]:
            raise TrainerError(f"{flag(stray[0])} needs --from a text-to-image pipeline.")
        return None
    prior = None
    if options.class_fingerprint is not None and options.class_prompt is not None:
        prior = PriorSpec(options.class_data, options.class_fingerprint, options.class_prompt, options.prior_weight)
    return TextSpec(options.train_text_encoder, options.instance_prompt, prior, tuple(options.preview_prompts or ()))


def text_to_flat(text: TextSpec) -> FlatSettings:
    flat = plain(train_text_encoder=text.train_text_encoder, instance_prompt=text.instance_prompt)
    if prior := text.prior:
        flat |= plain(
            class_data=prior.class_data,
            class_fingerprint=prior.class_fingerprint,
            class_prompt=prior.class_prompt,
            prior_weight=prior.weight,
        )
    return flat | plain(preview_prompts=text.preview_prompts or None)
