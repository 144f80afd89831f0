"""Settings of conditioning: what a model is told about each image, in training and when sampling."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, StringConstraints

from ddpm_trainer.config.data import IN_PIXELS
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.networks import OUR_NETWORK, TEXT_TO_IMAGE
from ddpm_trainer.config.section import DERIVED, FIXED, Needs, PathText, Section

Prompts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

PREVIEW_PROMPTS = 4
"""How many of the data's captions get a row in the grids by default."""

_WITHOUT_INPUTS = Needs("condition_channels", (None,), "cannot go with input images. --flip and --shift can")

_MOST_WARP_PROBABILITY = 0.5


def _check_warp_probability(value: object) -> object:
    with suppress(ValueError, TypeError):
        if value == "auto" or 0 <= float(value) <= _MOST_WARP_PROBABILITY:  # type: ignore[arg-type]
            return value
    raise ValueError(f"it should be auto, or a probability from 0 to {_MOST_WARP_PROBABILITY}")


WarpProbability = Annotated[float | Literal["auto"], BeforeValidator(_check_warp_probability)]


class TextOptions(Section):
    """Text-to-image fine-tuning"""

    needs = (TEXT_TO_IMAGE,)

    train_text_encoder: Annotated[bool, FIXED] = False
    """Train the text encoder too, or both of SDXL's, as the parameter group "text"."""
    trigger_word: Annotated[Words | None, FIXED] = None
    """Begin every caption that lacks this word with it. An image without a caption gets the word alone."""
    caption_marks: Annotated[bool, FIXED] = False
    """Put the trigger word where a caption has [trigger], and keep the tags before ||| in place. Default: on."""
    clip_skip: Annotated[int, Field(ge=1, le=12), FIXED] = 1
    """Stable Diffusion 1 and 2: the text encoder's layer to read, counted from its last. Many anime models need 2."""
    shuffle_tags: Annotated[bool, FIXED] = False
    """Put a caption's comma-separated tags in a new order each time that it is seen."""
    keep_tags: Annotated[NonNegativeInt, FIXED, Needs("shuffle_tags")] = 0
    """The number of tags at the front that --shuffle-tags leaves in place. With a trigger word, at least 1."""
    folder_repeats: Annotated[bool, FIXED] = False
    """Show the images in a folder such as 10_name ten times an epoch, with "name" for any missing caption."""
    repeats_fingerprint: Annotated[str | None, Field(title="the folders' repeats"), FIXED, DERIVED] = None
    kohya_project: Annotated[str | None, DERIVED] = None
    """The project folder or the dataset.toml that --data was, and that has its repeats and class tokens."""
    loss_mask: Annotated[bool, FIXED] = False
    """Count the loss only where NAME-masklabel.png is white, or without such a file where the image is opaque."""
    unmasked_weight: Annotated[float, Field(ge=0, le=1), FIXED, Needs("loss_mask")] = 0.0
    """How much the rest of the image counts."""
    masks_fingerprint: Annotated[str | None, Field(title="the masks of --loss-mask"), FIXED, DERIVED] = None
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
    """DreamBooth: the prompt for those. Default: their captions."""
    prior_weight: Annotated[
        NonNegativeFloat, FIXED, Needs("class_data", reason="needs --class-data and --class-prompt")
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


class ConditioningOptions(Section):
    """Conditioning"""

    condition_dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.1
    """The share of examples whose class, caption or other condition is hidden. It makes guidance possible."""
    augment: Annotated[WarpProbability, FIXED, OUR_NETWORK, IN_PIXELS, _WITHOUT_INPUTS] = 0.0
    """The probability of each of six warps: mirror, zoom, turn, stretch and two moves. The network is told of them, so
    they do not show in samples. With auto it follows the overfitting that the held-out images show."""


class ConditionRequest(Section):
    """What the images are to show"""

    class_: list[str] | None = None
    """A class by name; may be repeated. Default: each in turn."""
    prompt: list[str] | None = None
    """May be repeated; the prompts take turns."""
    negative_prompt: str = ""
    """What guidance pushes away from."""
    input: PathText | None = None
    """For an image-to-image model: a picture, or a folder of them. Each gives a file of its own name."""
    more_input: list[PathText] | None = None
    """For a model of --more-condition-data: the further inputs, in the same order; may be repeated."""
    input_scale: Annotated[float, Field(gt=0, le=16)] | None = None
    """Show the model the input at this factor of its size. Default: as in training."""
    input_half: Literal["left", "right"] | None = None
    """Each file of --input is a side-by-side pair, and this half is the input."""
    drawn_size: bool = False
    """Write each output at the size at which the model drew it, and not at its input's."""


@dataclass(frozen=True)
class Conditioning:
    """Every kind of condition that a model takes. With none of them, it is unconditional."""

    classes: tuple[str, ...]
    text: TextOptions | None
    inputs: InputOptions | None
    dropout: float
    """The share of training examples whose condition is hidden."""
    augment: WarpProbability
    """The probability of each warp. Warps are no kind of condition, since sampling cannot ask for them."""
    hidden_classes: int = 0
    """How many there are. Sampling cannot ask for those either."""

    @property
    def kinds(self) -> list[str]:
        """What the model is told, in words for a message. Code that treats all kinds alike asks this."""
        is_present = {
            "class labels": bool(self.classes),
            "prompts": self.text is not None,
            "input images": self.inputs is not None,
        }
        return [kind for kind, present in is_present.items() if present]

    @property
    def task(self) -> str:
        """The Hugging Face Hub's name for what such a model does."""
        if self.inputs:
            return "image-to-image"
        return "text-to-image" if self.text else "unconditional-image-generation"

    @property
    def can_be_guided(self) -> bool:
        """Whether the model also knows the unconditional case. A text model's base has learnt it already."""
        return self.text is not None or bool((self.kinds or self.hidden_classes) and self.dropout)

    def previews(self) -> ConditionRequest:
        """Return what the grids during training show."""
        text = self.text
        return ConditionRequest(prompt=list(text.preview_prompts or text.preview_captions or ()) if text else None)
