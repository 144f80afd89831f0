"""Settings of conditioning: what a model is told about each image, in training and when sampling."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ddpm_trainer.config.data import IN_PIXELS
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.networks import OUR_NETWORK
from ddpm_trainer.config.section import FIXED, Needs, PathText, Section
from ddpm_trainer.config.text import TextOptions

_WITHOUT_INPUTS = Needs("condition_channels", (None,), "cannot go with input images. --flip and --shift can")


class ConditioningOptions(Section):
    """Conditioning"""

    condition_dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.1
    """The share of examples whose class, caption or other condition is hidden. It makes guidance possible."""
    augment: Annotated[float, Field(ge=0, le=0.5), FIXED, OUR_NETWORK, IN_PIXELS, _WITHOUT_INPUTS] = 0.0
    """The probability of each of six warps: mirror, zoom, turn, stretch and two moves. The network is told of them, so
    they do not show in samples."""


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
    augment: float
    """The probability of each warp. Warps are no kind of condition, since sampling cannot ask for them."""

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
        return self.text is not None or bool(self.kinds and self.dropout)

    def previews(self) -> ConditionRequest:
        """Return what the grids during training show."""
        text = self.text
        return ConditionRequest(prompt=list(text.preview_prompts or text.preview_captions or ()) if text else None)
