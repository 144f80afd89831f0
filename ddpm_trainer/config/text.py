"""Settings of conditioning on text: captions, the text encoder and DreamBooth."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, StringConstraints

from ddpm_trainer.config.flat import FlatSettings, flatten, plain
from ddpm_trainer.config.section import DERIVED, FIXED, PathText, Section, flag
from ddpm_trainer.errors import TrainerError

Prompts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

PREVIEW_PROMPTS = 4
"""How many of the data's captions get a row in the grids by default."""


class TextOptions(Section):
    """Text-to-image fine-tuning"""

    train_text_encoder: Annotated[bool, FIXED] = False
    """Train the text encoder too, or both of SDXL's, as the parameter group "text"."""
    trigger_word: Annotated[Words | None, FIXED] = None
    """Begin every caption that lacks this word with it. An image without a caption gets the word alone."""
    shuffle_tags: Annotated[bool, FIXED] = False
    """Put a caption's comma-separated tags in a new order each time that it is seen."""
    keep_tags: Annotated[NonNegativeInt, FIXED] = 0
    """The number of tags at the front that --shuffle-tags leaves in place. With a trigger word, at least 1."""
    folder_repeats: Annotated[bool, FIXED] = False
    """Show the images in a folder such as 10_name ten times an epoch, with "name" for any missing caption."""
    repeats_fingerprint: Annotated[str | None, Field(title="the folders' repeats"), FIXED, DERIVED] = None
    buckets: Annotated[bool, FIXED] = False
    """Train each image near its own aspect ratio, at the area of --image-size. Default: on, unless --fit or an
    oblong --image-size is given."""
    cache_latents: bool = False
    """Encode each image once, and keep the autoencoder off the device. Default: on, unless --shift rules it out."""
    cache_text: bool = False
    """Encode each caption once, and keep the text encoders off the device. Default: on, unless --train-text-encoder
    or --shuffle-tags rules it out."""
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
    """A prompt for a row of the grids, which an export then shows; may be repeated. Default: captions from the data,
    which no export holds."""
    preview_captions: Annotated[Prompts | None, DERIVED] = None

    def with_previews_from(self, captions: Sequence[str]) -> "TextOptions":
        """Return these options with the first few different captions for the grids, unless those have their rows."""
        if self.preview_prompts or self.preview_captions:
            return self
        different = list(dict.fromkeys(filter(None, captions)))
        return self.model_copy(update={"preview_captions": different[:PREVIEW_PROMPTS]})


@dataclass(frozen=True)
class PriorSpec:
    """DreamBooth's prior preservation."""

    class_data: str | None
    """None in an export, which holds no path of the machine that trained it."""
    class_fingerprint: str
    class_prompt: str
    weight: float


@dataclass(frozen=True)
class CaptionSpec:
    """How the data's captions become those that are trained on. `TextOptions` describes the fields."""

    trigger_word: str | None
    shuffle_tags: bool
    keep_tags: int
    folder_repeats: bool
    repeats_fingerprint: str | None


@dataclass(frozen=True)
class TextSpec:
    """Conditioning on text."""

    train_text_encoder: bool
    instance_prompt: str | None
    prior: PriorSpec | None
    preview_prompts: tuple[str, ...]
    """Those that the user typed."""
    preview_captions: tuple[str, ...]
    """What the grids show without those. They are from the data, and so are private."""
    captions: CaptionSpec
    buckets: bool
    cache_latents: bool
    cache_text: bool

    @property
    def trigger(self) -> str | None:
        """What a prompt must say to call up what was trained."""
        return self.captions.trigger_word or self.instance_prompt

    @property
    def public_prompts(self) -> tuple[str, ...]:
        """The prompts that an export may show: the typed ones, or else the trigger."""
        return self.preview_prompts or ((self.trigger,) if self.trigger else ())


def resolve_captions(options: TextOptions) -> CaptionSpec:
    if options.keep_tags and not options.shuffle_tags:
        raise TrainerError("--keep-tags needs --shuffle-tags.")
    return CaptionSpec(**{field.name: getattr(options, field.name) for field in fields(CaptionSpec)})


def resolve_text(options: TextOptions, *, takes_prompts: bool) -> TextSpec | None:
    if not takes_prompts:
        if stray := [key for key in options.given_keys() if getattr(options, key) is not False]:
            raise TrainerError(f"{flag(stray[0])} needs --from a text-to-image pipeline.")
        return None
    prior = None
    if options.class_fingerprint is not None and options.class_prompt is not None:
        prior = PriorSpec(options.class_data, options.class_fingerprint, options.class_prompt, options.prior_weight)
    return TextSpec(
        train_text_encoder=options.train_text_encoder,
        instance_prompt=options.instance_prompt,
        prior=prior,
        preview_prompts=tuple(options.preview_prompts or ()),
        preview_captions=tuple(options.preview_captions or ()),
        captions=resolve_captions(options),
        buckets=options.buckets,
        cache_latents=options.cache_latents,
        cache_text=options.cache_text,
    )


def text_to_flat(text: TextSpec) -> FlatSettings:
    flat = plain(train_text_encoder=text.train_text_encoder, instance_prompt=text.instance_prompt)
    flat |= flatten(text.captions)
    flat |= plain(buckets=text.buckets, cache_latents=text.cache_latents, cache_text=text.cache_text)
    if prior := text.prior:
        flat |= plain(
            class_data=prior.class_data,
            class_fingerprint=prior.class_fingerprint,
            class_prompt=prior.class_prompt,
            prior_weight=prior.weight,
        )
    return flat | plain(preview_prompts=text.preview_prompts or None, preview_captions=text.preview_captions or None)
