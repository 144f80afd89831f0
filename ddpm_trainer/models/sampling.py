"""Sampling from a model: new images, variations of a given one, inpaintings and interpolations."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.core.devices import autocast
from ddpm_trainer.core.images import as_channels, to_grid, with_row_names
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key
from ddpm_trainer.diffusion.guidance import apply_guidance, apply_guidance_in_one_call, clip_to_pixels, inpaint
from ddpm_trainer.diffusion.objectives import Objective, Predictor
from ddpm_trainer.diffusion.process import Denoiser, add_noise, noisy_std
from ddpm_trainer.diffusion.samplers import build_sampler, sample_adams_bashforth
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.backbones import Backbone
from ddpm_trainer.models.codecs import Codec, Shape
from ddpm_trainer.models.conditioning import Conditioner, SampleConditions, keeping_the_input
from ddpm_trainer.models.palette import with_palette

_GPU_BATCH_PIXELS = 2**18
_GPU_BATCH_SIZE = 64
_CPU_BATCH_SIZE = 16
# Above either of these, one image keeps a CPU busy by itself.
_MOST_PIXELS_TO_BATCH_ON_A_CPU = 64**2
_MOST_PARAMETERS_TO_BATCH_ON_A_CPU = 5_000_000
_TRIPLES_IN_A_ROW = 3
_CPU = torch.device("cpu")

Noise = Callable[[Purpose, int], Tensor]
"""A purpose and the number of a step -> standard normal noise in the shape of the sampler's state, on its device."""


class Model(Protocol):
    """What sampling needs of a `DiffusionModel`."""

    spec: ModelSpec
    network: nn.Module
    backbone: Backbone
    objective: Objective
    codec: Codec
    conditioner: Conditioner

    @property
    def noise_shape(self) -> Shape: ...

    @property
    def device(self) -> torch.device: ...

    def predictor(self, condition: Condition, drop_condition: Tensor, sampling: SamplingOptions) -> Predictor: ...


@dataclass(frozen=True)
class Original:
    """A picture to vary or to inpaint."""

    image: Tensor
    """[1, channels, height, width] in -1..1."""
    strength: float
    """The share of the sampler's steps that it is taken back."""
    mask: Tensor | None
    """[1, 1, height, width]: 1 to paint and 0 to keep."""


@dataclass(frozen=True)
class Autoguidance:
    """Steering away from a worse model of the same images."""

    guide: Model
    weight: float


@dataclass(frozen=True)
class SampleRequest:
    """Everything that decides a set of samples, besides the model."""

    count: int
    seed: int
    sampling: SamplingOptions
    batch_size: int
    """Images are always computed this many at a time, because a kernel's rounding can depend on the batch's size."""
    conditions: SampleConditions
    images_per_turn: int = 1
    """How many images in a row take one condition, before the next has its turn."""
    original: Original | None = None
    interpolate_to: int | None = None
    """Another seed. The images then lead from image 0 of `seed` to image 0 of this one, under the first condition."""
    autoguidance: Autoguidance | None = None
    image_size: tuple[int, int] | None = None
    """Another height and width than the model's own, for a network that works at any size."""
    precision: str = "no"
    """With "bf16" or "fp16", the backbone runs under autocast. The sampler and the codec do not."""
    classes: Sequence[str] = ()
    """All of the model's, if each is to have noise of its own."""
    all_channels: bool = False
    """Give any mask and any further bands too, and not only the channels that show as a picture."""

    def noise_number(self, index: int) -> int:
        """Return the number of an image's noise. A class has the numbers that it gets when all classes take turns."""
        names = self.conditions.names
        if not (self.classes and names) or self.images_per_turn > 1:
            return index
        rounds, turn = divmod(index, len(names))
        earlier = rounds * names.count(names[turn]) + names[:turn].count(names[turn])
        return earlier * len(self.classes) + self.classes.index(names[turn])

    def name_of(self, index: int) -> str | None:
        """Return the class of an image, if it has one."""
        names = self.conditions.names if self.interpolate_to is None else self.conditions.names[:1]
        return names[index // self.images_per_turn % len(names)] if names else None

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Rows and columns: a row for each class or prompt, and otherwise one."""
        has_rows = self.conditions.are_rows and self.interpolate_to is None
        rows = min(len(self.conditions.wanted), self.count) if has_rows else 1
        return rows, math.ceil(self.count / rows)

    def batches(self) -> list[range]:
        """Return the numbers of the images in each batch. The last may run past the count."""
        return [range(first, first + self.batch_size) for first in range(0, self.count, self.batch_size)]

    def condition_of(self, indices: Iterable[int]) -> Condition:
        """Return the conditions of these images."""
        wanted = self.conditions.wanted if self.interpolate_to is None else self.conditions.wanted[:1]
        return Condition.join([wanted[index // self.images_per_turn % len(wanted)] for index in indices])


def plan_samples(
    model: Model,
    count: int,
    seed: int,
    sampling: SamplingOptions,
    conditions: ConditionRequest,
    examples: Iterable[Batch] = (),
) -> SampleRequest:
    """Return a checked request for new images. Conditions that are not asked for may come from the real `examples`."""
    if count < 1:
        raise TrainerError(f"Cannot draw {count} images.")
    choices = model.conditioner.from_request(conditions, examples)
    classes = model.spec.conditioning.classes if sampling.noise_by_class else ()
    return SampleRequest(count, seed, sampling, _default_batch_size(model), choices, classes=classes)


def _default_batch_size(model: Model) -> int:
    pixels = model.spec.image.pixels
    if model.device.type != "cpu":
        return max(1, min(_GPU_BATCH_SIZE, _GPU_BATCH_PIXELS // pixels))
    parameters = sum(parameter.numel() for parameter in model.network.parameters())
    is_small = pixels <= _MOST_PIXELS_TO_BATCH_ON_A_CPU and parameters < _MOST_PARAMETERS_TO_BATCH_ON_A_CPU
    return _CPU_BATCH_SIZE if is_small else 1


def sample_all(model: Model, request: SampleRequest) -> Tensor:
    """Return [count, channels, height, width] in 0..1, on the CPU."""
    return torch.cat([sample_batch(model, request, indices)[-1] for indices in request.batches()])


def sample_grid(
    model: Model,
    count: int,
    seed: int,
    examples: Iterable[Batch],
    draw: Callable[[Model, SampleRequest], Tensor] = sample_all,
) -> Image.Image:
    """Return the grid of a milestone: a full row for each class or preview prompt, or else about a square."""
    request = plan_samples(model, count, seed, model.spec.sampling, model.spec.conditioning.previews(), examples)
    if model.spec.conditioning.inputs:
        return _grid_of_triples(model, request, examples)
    rows, columns = request.grid_shape
    if rows > 1:
        request = replace(request, count=rows * columns, images_per_turn=columns)
    batches = max(1, request.count // request.batch_size)
    request = replace(request, batch_size=math.ceil(request.count / batches))  # so that no batch is mostly padding
    grid = to_grid(draw(model, request), columns if rows > 1 else None)
    return with_row_names(grid, request.conditions.names[:rows] if rows > 1 else [])


def _grid_of_triples(model: Model, request: SampleRequest, examples: Iterable[Batch]) -> Image.Image:
    """Return each example's input, output and truth side by side. There are as many as fill the grid's rows."""
    truth = torch.cat([batch.images[:, : model.spec.image.shown_channels] for batch in examples])
    across = min(_TRIPLES_IN_A_ROW, len(truth))
    count = len(truth) // across * across
    outputs = sample_all(model, replace(request, count=count, batch_size=min(count, request.batch_size)))
    inputs = request.condition_of(range(count)).input_images
    assert inputs is not None
    triples = torch.stack([as_channels(inputs, truth.shape[1]) / 2 + 0.5, outputs, truth[:count] / 2 + 0.5], dim=1)
    return to_grid(triples.flatten(0, 1), columns=3 * across)


@torch.no_grad()
def sample_batch(model: Model, request: SampleRequest, indices: range, *, every_step: bool = False) -> list[Tensor]:
    """Return one batch's [n, channels, height, width] in 0..1 on the CPU, after the last step or after each."""
    original, wanted = request.original, request.condition_of(indices)
    image_shape = (model.spec.image.shape[0], *(request.image_size or model.spec.image.image_size))

    def noise(purpose: Purpose, step: int) -> Tensor:
        return noise_for(request, indices, purpose, step, model.codec.encoded_shape(image_shape), model.device)

    if model.conditioner.hidden_classes and not original:  # whose own is unknown
        wanted = model.conditioner.completed(wanted.to(model.device), noise(Purpose.NOISE, 0))
    frames = []
    states = _trajectory(model, request, guided_denoiser(model, request, wanted, len(indices)), noise)
    for state in deque(states, maxlen=None if every_step else 1):
        images = model.codec.decode(state).float().cpu()
        if request.sampling.palette:
            images = with_palette(refuse_non_finite(images), request.sampling.palette)
        if original and original.mask is not None:
            images = original.image.lerp(images, original.mask)  # an autoencoder does not give back what it took
        if inputs := model.spec.conditioning.inputs:
            images = keeping_the_input(images, wanted, inputs)
        images = images if request.all_channels else images[:, : model.spec.image.shown_channels]
        frames.append((refuse_non_finite(images[: request.count - indices.start]) / 2 + 0.5).clamp(0, 1))
    return frames


def refuse_non_finite(images: Tensor) -> Tensor:
    """Return the images, unless the model has failed on them."""
    if not images.isfinite().all():
        raise TrainerError("The model drew pixels that are not finite.")
    return images


def final_state(model: Model, request: SampleRequest, denoise: Denoiser, noise: Noise) -> Tensor:
    """Return what the request's sampler makes of any denoiser and any noise, before it is decoded."""
    return deque(_trajectory(model, request, denoise, noise), maxlen=1).pop()


def _trajectory(model: Model, request: SampleRequest, denoise: Denoiser, noise: Noise) -> Iterator[Tensor]:
    """Return the sampler's state after each of its steps."""
    sampling, original, device = request.sampling, request.original, model.device
    exact, half_logsnrs = model.backbone.sampling_levels(
        model.objective.at_size(request.image_size), sampling, original.strength if original else 1.0
    )
    epsilon = noise(Purpose.NOISE, 0)
    first = torch.full([len(epsilon)], (exact or half_logsnrs)[0], device=device)
    noisy = epsilon * noisy_std(first)
    if original:
        known = model.codec.encode(original.image.to(device), torch.tensor([request.seed], device=device))
        if original.strength < 1:
            noisy = add_noise(known, epsilon, first)
        if original.mask is not None:
            denoise = inpaint(denoise, known, F.adaptive_max_pool2d(original.mask, list(known.shape[2:])).to(device))

    fresh_noise = partial(noise, Purpose.SAMPLER_NOISE)
    for state in sample_adams_bashforth(denoise, noisy, exact, fresh_noise):
        noisy = state
        yield state
    yield from build_sampler(sampling.sampler, sampling.eta)(denoise, noisy, half_logsnrs, fresh_noise)


def guided_denoiser(model: Model, request: SampleRequest, wanted: Condition, count: int) -> Denoiser:
    """Return the denoiser of `count` images with these conditions, under autoguidance and classifier-free guidance."""
    sampling = request.sampling

    def denoiser_of(source: Model, condition: Condition, rows: int = count) -> Denoiser:
        drop_none = torch.zeros(rows, dtype=torch.bool, device=model.device)
        predict = source.predictor(condition.to(model.device), drop_none, sampling)
        if request.precision != "no":
            predict = autocast(model.device, request.precision)(predict)
        denoise = source.objective.denoiser(predict)
        # A clamped loss leaves it to chance how far an estimate overshoots, and guidance would magnify that.
        return clip_to_pixels(denoise) if source.spec.objective.clamp_loss and sampling.clip_sample else denoise

    denoise = denoiser_of(model, wanted)
    if autoguidance := request.autoguidance:
        # The guide of another run may have other hidden classes, and is then told none.
        knows_them = autoguidance.guide.spec.conditioning.hidden_classes == model.spec.conditioning.hidden_classes
        worse = denoiser_of(autoguidance.guide, wanted if knows_them else wanted._replace(hidden_classes=None))
        denoise = apply_guidance(denoise, worse, autoguidance.weight, sampling.guidance_interval)
    if sampling.guidance != 1:
        negative = Condition.join([request.conditions.negative] * count)
        if wanted.hidden_classes is not None:
            negative = negative.to(model.device)._replace(hidden_classes=torch.zeros_like(wanted.hidden_classes))
        how = (sampling.guidance, sampling.guidance_interval, model.backbone.limit_guided)
        # One call of twice the size halves the launches.
        if not autoguidance and _shapes_of(wanted) == _shapes_of(negative):
            both = denoiser_of(model, Condition.join([wanted, negative]), 2 * count)
            denoise = apply_guidance_in_one_call(denoise, both, *how)
        else:
            weak = denoiser_of(model, negative)
            denoise = apply_guidance(denoise, weak, *how)
    return clip_to_pixels(denoise) if sampling.clip_sample else denoise


def _shapes_of(condition: Condition) -> list[object]:
    return [(field.shape, field.device) if isinstance(field, Tensor) else type(field) for field in condition]


def noise_for(
    request: SampleRequest, indices: range, purpose: Purpose, step: int, shape: Shape, device: torch.device = _CPU
) -> Tensor:
    """Return standard normal noise for these images. Each row depends on the seed and its index alone."""

    def noise_of(seed: int, numbers: Tensor) -> Tensor:
        return normal(child_keys(root_key(seed, Purpose.SAMPLE, step), numbers).to(device), purpose, shape)

    if request.interpolate_to is None:
        return noise_of(request.seed, torch.tensor([request.noise_number(index) for index in indices]))
    numbers = torch.tensor(indices)
    # Along a quarter circle, where the noise keeps its variance. On a straight line it would halve.
    angle = (math.pi / 2 * numbers / max(1, request.count - 1)).reshape(-1, 1, 1, 1).to(device)
    firsts = torch.full_like(numbers, request.noise_number(0))
    return angle.cos() * noise_of(request.seed, firsts) + angle.sin() * noise_of(request.interpolate_to, firsts)
