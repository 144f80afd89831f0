"""Settings of conditioning on text: captions, the text encoder and DreamBooth."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, StringConstraints

from ddpm_trainer.config.networks import TEXT_TO_IMAGE
from ddpm_trainer.config.section import DERIVED, FIXED, Needs, PathText, Section

Prompts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

PREVIEW_PROMPTS = 4
"""How many of the data's captions get a row in the grids by default."""


class TextOptions(Section):
    """Text-to-image fine-tuning"""

    needs = (TEXT_TO_IMAGE,)

    train_text_encoder: Annotated[bool, FIXED] = False
    """Train the text encoder too, or both of SDXL's, as the parameter group "text"."""
    trigger_word: Annotated[Words | None, FIXED] = None
    """Begin every caption that lacks this word with it. An image without a caption gets the word alone."""
    shuffle_tags: Annotated[bool, FIXED] = False
    """Put a caption's comma-separated tags in a new order each time that it is seen."""
    keep_tags: Annotated[NonNegativeInt, FIXED, Needs("shuffle_tags")] = 0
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
    prior_weight: Annotated[
        NonNegativeFloat, FIXED, Needs("class_prompt", reason="needs --class-data and --class-prompt")
    ] = 1.0
    """DreamBooth: the factor on their loss."""
    preview_prompts: Prompts | None = None
    """A prompt for a row of the grids, which an export then shows; may be repeated. Default: captions from the data,
    which no export holds."""
    preview_captions: Annotated[Prompts | None, DERIVED] = None
    """What the grids show without those. They are from the data, and so are private."""

    def with_previews_from(self, captions: Sequence[str]) -> "TextOptions":
        """Return these options with the first few different captions for the grids, unless those have their rows."""
        if self.preview_prompts or self.preview_captions:
            return self
        different = list(dict.fromkeys(filter(None, captions)))
        return self.but(preview_captions=different[:PREVIEW_PROMPTS])

    @property
    def trigger(self) -> str | None:
        """What a prompt must say to call up what was trained."""
        return self.trigger_word or self.instance_prompt

    @property
    def public_prompts(self) -> list[str]:
        """The prompts that an export may show: the typed ones, or else the trigger."""
        return self.preview_prompts or ([self.trigger] if self.trigger else [])
