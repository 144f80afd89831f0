"""Conditioners: from what the data or a user says about an image to what the network reads.

Each kind of condition is one class here, and fills its own fields of `Condition`. A model may have several kinds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.inputs import InputOptions, Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.core.images import luma
from ddpm_trainer.errors import TrainerError, did_you_mean
from ddpm_trainer.models.backbones import Part

_CLASSES_LISTED = 20
_LEAST_CHROMA = 1e-6
_TEMPERATURE = 0.1
_LEAST_QUANTILE = 1e-5
_LOG_OF_ZERO = -100.0  # kept finite

_NO_PROMPTS = "This model does not read prompts."
_NO_INPUTS = "This model takes no --input. Train one with --condition, or vary a picture with --image."
_REFUSALS = {
    "prompt": _NO_PROMPTS,
    "negative_prompt": _NO_PROMPTS,
    "class_": "This model has no classes. Train one with --class-conditional.",
    "input": _NO_INPUTS,
    "more_input": _NO_INPUTS,
    "input_scale": _NO_INPUTS,
    "input_half": _NO_INPUTS,
    "drawn_size": _NO_INPUTS,
}
"""For each field of `ConditionRequest`, what to say if it is given to a model that has no use for it."""


class SampleConditions(NamedTuple):
    """The conditions of a set of samples. Each is a `Condition` of one row, as the data would give it."""

    wanted: Sequence[Condition]
    """These take turns from image to image."""
    negative: Condition
    """What classifier-free guidance pushes away from."""
    are_rows: bool = True
    """Whether a grid gives each of them a row. If not, as with one for every image, the grid is about square."""
    names: Sequence[str] = ()
    """What to call each of them, if they are classes."""


class ConditionKind(Part, ABC):
    """One kind of condition."""

    request_fields: tuple[str, ...] = ()
    """The fields of `ConditionRequest` that it reads."""
    input_channels = 0
    """The number of channels that it puts into `Condition.input_channels`."""

    @abstractmethod
    def from_batch(self, batch: Batch) -> Condition:
        """Return this kind's condition of each example: from the batch's own, or derived from its images."""

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        """Return this kind's conditions for sampling. One that sampling cannot ask for has none.

        `examples` are real ones, in case the request names none. Grids and scores pass some. The `sample` command and
        method pass none, and a kind that then has nothing to go by raises a TrainerError that names its flag.
        """
        return SampleConditions([Condition()], negative=Condition())

    @abstractmethod
    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        """Return the fields that the network reads, with nothing told about the rows where [n] `dropped` is true."""


class ClassLabels(ConditionKind):
    """One class for each image."""

    request_fields = ("class_",)

    def __init__(self, classes: Sequence[str], *, knows_any_class: bool = True) -> None:
        self._classes = classes
        self._knows_any_class = knows_any_class

    def from_batch(self, batch: Batch) -> Condition:
        return Condition(class_ids=batch.condition.class_ids)

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        class_ids = [self._class_id(name) for name in request.class_ or ()] or self._unnamed(request)
        wanted = [Condition(class_ids=torch.tensor([class_id])) for class_id in class_ids]
        names = [self._classes[class_id] for class_id in class_ids if class_id != ANY_CLASS]
        return SampleConditions(wanted, negative=Condition(class_ids=torch.tensor([ANY_CLASS])), names=names)

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        assert condition.class_ids is not None
        return Condition(class_ids=torch.where(dropped, ANY_CLASS, condition.class_ids))

    def _unnamed(self, request: ConditionRequest) -> Sequence[int]:
        """Return each class in turn. An input has a class of its own, which is unknown, so the model is told none."""
        if not request.input:
            return range(len(self._classes))
        if not self._knows_any_class:
            raise TrainerError("This model needs the class of its input. Give --class.")
        return [ANY_CLASS]

    def _class_id(self, name: str) -> int:
        """Return the number of a class. A number may stand for it, unless the classes' own names are numbers."""
        classes = self._classes
        if name in classes:
            return classes.index(name)
        if name.isdecimal() and int(name) < len(classes) and not any(other.isdecimal() for other in classes):
            return int(name)
        listed = ", ".join(classes[:_CLASSES_LISTED]) + (", ..." if len(classes) > _CLASSES_LISTED else "")
        raise TrainerError(f"There is no class {name!r}; this model has {listed}.{did_you_mean(name, classes)}")


class Warps(ConditionKind):
    """How each training image has been warped. A sample is told of no warp, and so shows none."""

    def from_batch(self, batch: Batch) -> Condition:
        return Condition(warps=batch.condition.warps)

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        return Condition(warps=condition.warps)  # never hidden, or guidance would push away from warped images


class HiddenClasses(ConditionKind):
    """A cluster for each image, which training works out and sampling draws. See hidden_classes.py."""

    def __init__(self, count: int, classes: int) -> None:
        self.count = count
        self._log_shares = nn.Embedding.from_pretrained(torch.zeros(classes + 1, count))  # the last row is any class

    def from_batch(self, batch: Batch) -> Condition:
        return Condition()

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        weights = condition.hidden_classes
        return Condition(hidden_classes=None if weights is None else weights * ~dropped[:, None])

    def drawn(self, noise: Tensor, class_ids: Tensor | None) -> Tensor:
        """Return each image's class as [n, count] weights, from the first few values of its standard normal noise.

        This is the Gumbel-max trick, softened a little, so that a path between two noises blends their classes.
        """
        values = noise.flatten(1)[:, : self.count]
        quantiles = (0.5 + (values / math.sqrt(2)).erf() / 2).clamp(_LEAST_QUANTILE, 1 - _LEAST_QUANTILE)
        log_shares = self._log_shares.weight[ANY_CLASS if class_ids is None else class_ids]
        return ((log_shares - (-quantiles.log()).log()) / _TEMPERATURE).softmax(1)

    def set_shares(self, class_ids: Tensor, hidden: Tensor) -> None:
        """Note how common each is in each class, from [n] examples. A class has one more, spread as in any class."""
        counts = torch.zeros(self._log_shares.weight.shape).index_put_(
            (class_ids, hidden), torch.ones(()), accumulate=True
        )
        counts += hidden.bincount(minlength=self.count) / len(hidden)
        self._log_shares.weight.copy_((counts / counts.sum(1, keepdim=True)).log().clamp(min=_LOG_OF_ZERO))

    def modules(self) -> dict[str, nn.Module]:
        return {"hidden_classes": self._log_shares}


class InputImages(ConditionKind):
    """A picture for each image, which is joined to the noisy one with a channel that says where it is given.

    For latents, each square of pixels becomes the channels of one position. That loses nothing and needs no encoder.
    """

    request_fields = ("input", "more_input", "input_scale", "input_half", "drawn_size")

    def __init__(self, spec: InputOptions, size: tuple[int, int], stride: int) -> None:
        self._shape = (spec.condition_channels, *size)
        self._stride = stride
        self.input_channels = (spec.condition_channels + 1) * stride**2

    def from_batch(self, batch: Batch) -> Condition:
        return of_inputs(batch.condition.input_images, batch.condition.input_known)

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch]) -> SampleConditions:
        """Return no more than a blank: the inputs of a request are of any size, and come tile by tile."""
        if not request.input and not examples:
            raise TrainerError("This model makes pictures from pictures. Give --input, with a file or a folder.")
        blank = Condition(input_images=torch.zeros(1, *self._shape), input_known=torch.zeros(1, 1, *self._shape[1:]))
        return SampleConditions([blank], negative=blank, are_rows=False)

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        images, known = condition.input_images, condition.input_known
        assert images is not None and known is not None
        known = known * ~dropped[:, None, None, None]
        return Condition(
            input_channels=F.pixel_unshuffle(torch.cat([images * known, known], dim=1), self._stride),
            input_known=F.pixel_unshuffle(known, self._stride).amin(1, keepdim=True),
        )


def of_inputs(images: Tensor | None, known: Tensor | None) -> Condition:
    """Return the condition of some inputs, which have no holes unless `known` says so."""
    assert images is not None
    return Condition(input_images=images, input_known=torch.ones_like(images[:, :1]) if known is None else known)


def keeping_the_input(images: Tensor, condition: Condition, spec: InputOptions) -> Tensor:
    """Return samples with what their inputs have settled: the pixels around a hole, or a grey picture's brightness."""
    inputs, known = condition.input_images, condition.input_known
    assert inputs is not None
    if spec.task is Task.INPAINT and known is not None:
        return images.lerp(inputs, known)
    if spec.task is Task.COLOUR:
        # Where a colour would leave the range, it is made paler, so that no clamp changes the brightness.
        chroma = images - luma(images)
        room = (1 - chroma.sign() * inputs) / chroma.abs().clamp(min=_LEAST_CHROMA)
        return inputs + chroma * room.amin(1, keepdim=True).clamp(0, 1)
    return images


class Conditioner(Part):
    """All the kinds of condition that a model takes. With none, the model is unconditional."""

    def __init__(self, kinds: Sequence[ConditionKind]) -> None:
        self._kinds = kinds
        self.hidden_classes = next((kind for kind in kinds if isinstance(kind, HiddenClasses)), None)

    @property
    def input_channels(self) -> int:
        """The number of channels that the conditions add to the network's input."""
        return sum(kind.input_channels for kind in self._kinds)

    def from_batch(self, batch: Batch) -> Condition:
        """Return the conditions of a batch's examples."""
        return _combined(kind.from_batch(batch) for kind in self._kinds)

    def from_request(self, request: ConditionRequest, examples: Iterable[Batch] = ()) -> SampleConditions:
        """Return the conditions for sampling, and refuse any part of the request that would be ignored."""
        used = {field for kind in self._kinds for field in kind.request_fields}
        if ignored := [field for field in _REFUSALS if getattr(request, field) and field not in used]:
            raise TrainerError(_REFUSALS[ignored[0]])
        of_kinds = [kind.from_request(request, examples) for kind in self._kinds]
        turns = max((len(choices.wanted) for choices in of_kinds), default=1)
        wanted = [
            _combined(choices.wanted[turn % len(choices.wanted)] for choices in of_kinds) for turn in range(turns)
        ]
        if examples and any(isinstance(kind, InputImages) for kind in self._kinds):
            # Each sample is then to match one real example, and is told all that is known of that one.
            wanted = [self.from_batch(batch).row(row) for batch in examples for row in range(len(batch.keys))]
        negative = _combined(choices.negative for choices in of_kinds)
        are_rows = all(choices.are_rows for choices in of_kinds)
        names = [name for choices in of_kinds for name in choices.names] if are_rows else []
        return SampleConditions(wanted, negative, are_rows, names)

    def completed(self, condition: Condition, noise: Tensor) -> Condition:
        """Return the condition of new images with what their first noise decides."""
        if self.hidden_classes is None:
            return condition
        return condition._replace(hidden_classes=self.hidden_classes.drawn(noise, condition.class_ids))

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        """Return what the network reads, with nothing told about the rows where [n] `dropped` is true."""
        return _combined(kind.encode(condition, dropped) for kind in self._kinds)

    def modules(self) -> dict[str, nn.Module]:
        return {name: module for kind in self._kinds for name, module in kind.modules().items()}

    def groups(self) -> dict[str, nn.Module]:
        return {name: module for kind in self._kinds for name, module in kind.groups().items()}


def build_conditioner(model: ModelSpec) -> Conditioner:
    """Return the conditioner of one of our own networks. A pretrained family builds its own."""
    kinds: list[ConditionKind] = []
    if model.conditioning.classes:
        kinds.append(ClassLabels(model.conditioning.classes, knows_any_class=model.conditioning.can_be_guided))
    if inputs := model.conditioning.inputs:
        kinds.append(
            InputImages(inputs, model.image.image_size, model.autoencoder.latent_stride if model.autoencoder else 1)
        )
    if model.conditioning.augment:
        kinds.append(Warps())
    if model.conditioning.hidden_classes:
        kinds.append(HiddenClasses(model.conditioning.hidden_classes, len(model.conditioning.classes)))
    return Conditioner(kinds)


def _combined(conditions: Iterable[Condition]) -> Condition:
    """Return one condition with the fields that any of these fill."""
    return reduce(Condition.with_fields_of, conditions, Condition())
