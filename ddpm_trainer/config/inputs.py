"""Settings of image to image: where the input of each image comes from, and how inputs are read."""

import os
import re
from enum import Enum
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from ddpm_trainer.config.section import AUTO, DERIVED, FIXED, OneOf, PathText, Section, flag
from ddpm_trainer.core.locations import absolute_data
from ddpm_trainer.errors import TrainerError

ResizeFilter = Literal["bicubic", "lanczos", "box", "nearest", "labels", "auto"]

ONE_SOURCE_OF_INPUTS = OneOf("source of inputs")
WHITE = 255

_LARGEST_FACTOR = 16


class Task(Enum):
    """What an image-to-image model does. All but the first derive the input from the image."""

    PAIRS = "pairs"
    UPSCALE = "downscale"
    COLOUR = "grayscale"
    INPAINT = "mask"


DataLocation = Annotated[PathText, AfterValidator(absolute_data)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def _parse_condition(text: str) -> str:
    text = "".join(text.lower().split()).replace("greyscale", "grayscale")
    if text in ("left", "right", "grayscale", "mask"):
        return text
    factor = re.fullmatch(r"downscale:([0-9]{1,9})x?", text)
    if not factor:
        raise ValueError("write left, right, downscale:N, grayscale or mask; for a folder, give --condition-data")
    if not 1 <= int(factor[1]) <= _LARGEST_FACTOR:
        raise ValueError(f"the factor must be from 2 to {_LARGEST_FACTOR}, or 1 with --degrade")
    return f"downscale:{int(factor[1])}"


class InputForm(Section):
    """How the training set's inputs of one kind were read. Sampling reads an input alike."""

    channels: PositiveInt
    bits: int
    bands: bool
    white: PositiveInt
    ranges: dict[str, tuple[float, float]]


class InputOptions(Section):
    """Image to image"""

    condition: Annotated[Annotated[str, AfterValidator(_parse_condition)] | None, FIXED, ONE_SOURCE_OF_INPUTS] = None
    """left or right: each image is a side-by-side pair, and that half is the input. downscale:N, grayscale or mask:
    the input is derived from the image, to learn upscaling, colouring or inpainting."""
    condition_data: Annotated[PathText | None, ONE_SOURCE_OF_INPUTS] = None
    """Input images, matched to those of --data by their paths, which may differ by a word such as _mask."""
    more_condition_data: Annotated[list[DataLocation] | None, BeforeValidator(_as_list)] = None
    """A further input for each image, beside that of --condition-data; may be repeated."""
    val_condition_data: PathText | None = None
    """The inputs of --val-data."""
    condition_filter: Annotated[ResizeFilter, FIXED] = "auto"
    """How the inputs of pairs are resized. auto keeps the classes of label maps and the lines of drawings. labels
    takes nearest for any picture of few flat colours, and bicubic for others."""
    degrade: Annotated[bool, FIXED] = False
    """Blur each input, add noise and compress it. Alone, this trains a model that restores pictures at their own size,
    and with downscale:N one that enlarges damaged pictures."""
    condition_channels: Annotated[PositiveInt, Field(title="the inputs' channels"), FIXED, DERIVED] = AUTO
    """Of all inputs together. The next four are of the first input."""
    condition_bits: Annotated[int, DERIVED] = AUTO
    condition_bands: Annotated[bool, DERIVED] = AUTO
    condition_white: Annotated[PositiveInt, DERIVED] = AUTO
    """The byte that counts as white. It is low for maps of class numbers, which would otherwise all look black."""
    condition_ranges: Annotated[dict[str, tuple[float, float]], DERIVED] = AUTO
    """Black and white in files of over 8 bits, as the training set had them."""
    more_input_forms: Annotated[tuple[InputForm, ...] | None, DERIVED] = None
    condition_growth: Annotated[PositiveFloat, DERIVED] = AUTO
    """The side of an image over that of its input, where pairs go from small to large, and otherwise 1."""
    condition_scale: Annotated[PositiveFloat, DERIVED] = AUTO
    """The factor by which training resized its inputs, before any `largest_side`. Sampling does the same."""

    @property
    def task(self) -> Task:
        """What a model with these inputs does, if there are any."""
        name = (self.condition or "").partition(":")[0]
        return next((task for task in Task if task.value == name), Task.PAIRS)

    @property
    def factor(self) -> int:
        """The side of an image over that of its input."""
        return int(str(self.condition).partition(":")[2]) if self.task is Task.UPSCALE else 1

    @property
    def forms(self) -> list[InputForm]:
        """How each input is read, in the order of their channels."""
        more = self.more_input_forms or ()
        first = InputForm(
            channels=self.condition_channels - sum(form.channels for form in more),
            bits=self.condition_bits,
            bands=self.condition_bands,
            white=self.condition_white,
            ranges=self.condition_ranges or {},
        )
        return [first, *more]

    @property
    def halves(self) -> tuple[str | None, str | None]:
        """Which half of a side-by-side file is the image, and which the input."""
        return {"left": ("right", "left"), "right": ("left", "right")}.get(self.condition or "", (None, None))


def check_inputs(options: InputOptions, *, has_column: bool, has_val_data: bool) -> InputOptions | None:
    """Return the options, or None if they name no inputs. Refuse what would be ignored."""
    if options.degrade and not (options.condition or options.condition_data or has_column):
        options = options.but(condition="downscale:1")
    if options.more_condition_data and (has_val_data or not options.condition_data):
        raise TrainerError("--more-condition-data needs --condition-data, and cannot go with --val-data.")
    if not (options.condition or options.condition_data or has_column):
        if stray := [key for key in options.given_keys() if getattr(options, key)]:
            raise TrainerError(
                f"{flag(stray[0])} needs inputs: give --condition, --condition-data or --condition-column."
            )
        return None
    if options.degrade and options.task is not Task.UPSCALE:
        raise TrainerError("--degrade needs --condition downscale:N, or no other source of inputs.")
    if options.task is Task.UPSCALE and options.factor == 1 and not options.degrade:
        raise TrainerError("With --condition downscale:1, each input would be its image. Give --degrade.")
    if bool(options.val_condition_data) != bool(options.condition_data and has_val_data):
        raise TrainerError("--val-data and --val-condition-data go together, in a run with --condition-data.")
    return options


def describe_inputs(spec: InputOptions | None) -> str:
    """Return what a network's weights depend on, in words."""
    if spec is None:
        return "no input images"
    return (
        f"pairs with {spec.condition_channels}-channel inputs"
        if spec.task is Task.PAIRS
        else f"--condition {spec.condition}"
    )
