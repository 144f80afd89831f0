"""SampleRequest images from a model: new ones, variations of a given one, inpaintings and interpolations."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_trainer.config.objectives import SamplingSettings
from ddpm_trainer.config.section import Layers, Values, check, select
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key
from ddpm_trainer.diffusion.guidance import apply_guidance, clip_to_pixels, inpaint
from ddpm_trainer.diffusion.process import Denoiser, add_noise, noisy_std
from ddpm_trainer.diffusion.samplers import build_sampler
from ddpm_trainer.errors import TrainerError, did_you_mean

if TYPE_CHECKING:
    from ddpm_trainer.models.diffusion_model import DiffusionModel


@dataclass(frozen=True)
class SampleRequest:
    count: int
    seed: int
    sampling: SamplingSettings
    group: int
    """Images are always computed this many at a time, because a kernel's rounding can depend on the batch's size."""
    labels: Sequence[int]
    prompts: Sequence[str]
    columns: int | None = None
    """Image i takes label and prompt number i // columns, cyclically; without columns, number i."""
    negative_prompt: str = ""
    original: Tensor | None = None
    """[1, channels, height, width] in -1..1."""
    strength: float = 1.0
    """The share of the sampler's steps that the original is taken back."""
    mask: Tensor | None = None
    """[1, 1, height, width]: 1 to paint and 0 to keep."""
    other_seed: int | None = None
    """The images then lead from image 0 of `seed` to image 0 of this one."""
    guide: "DiffusionModel | None" = None
    """A worse model of the same images, to steer away from by the weight `autoguidance`."""
    autoguidance: float = 1.0

    @property
    def grid_shape(self) -> tuple[int, int]:
        """Rows and columns: a row for each class or prompt, and one for an interpolation."""
        rows = min(max(len(self.labels), len(self.prompts)), self.count) if self.other_seed is None else 1
        return rows, -(-self.count // rows)

    def in_rows(self) -> "SampleRequest":
        """With the count rounded up to fill the grid."""
        rows, columns = self.grid_shape
        return replace(self, count=rows * columns, columns=columns) if rows > 1 else self

    def groups(self) -> list[range]:
        return [range(first, first + self.group) for first in range(0, self.count, self.group)]


def plan_samples(
    model: "DiffusionModel",
    count: int,
    seed: int,
    options: Values | None = None,
    labels: Sequence[str] = (),
    prompts: Sequence[str] = (),
) -> SampleRequest:
    """`options` are laid over the model's own sampling settings."""
    if count < 1:
        raise TrainerError(f"Cannot draw {count} images.")
    if prompts and not model.takes_prompts:
        raise TrainerError("This model does not read prompts.")
    given = check(options or {}, [SamplingSettings])
    asked = Layers([SamplingSettings], select(model.settings, SamplingSettings), given).resolve(SamplingSettings)
    numbers = [_class_number(label, model.classes) for label in labels] or range(len(model.classes)) or [-1]
    return SampleRequest(count, seed, complete_sampling(asked, model), _group_size(model), numbers, prompts or [""])


def complete_sampling(asked: SamplingSettings, model: "DiffusionModel") -> SamplingSettings:
    steerable = model.takes_prompts or bool(model.classes and model.settings["condition_dropout"])
    return asked.completed(model.settings, steerable)


def _class_number(label: str, classes: Sequence[str]) -> int:
    if not classes:
        raise TrainerError("This model has no classes. Train one with --class-conditional.")
    if label in classes:
        return classes.index(label)
    if label.isdecimal() and int(label) < len(classes) and not any(name.isdecimal() for name in classes):
        return int(label)
    listed = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
    raise TrainerError(f"There is no class {label!r}; this model has {listed}.{did_you_mean(label, classes)}")


def _group_size(model: "DiffusionModel") -> int:
    pixels = math.prod(model.shape[1:])
    if model.device.type != "cpu":
        return max(1, min(64, 2**18 // pixels))
    return 16 if pixels <= 64**2 and sum(parameter.numel() for parameter in model.network.parameters()) < 5e6 else 1


def draw(model: "DiffusionModel", drawing: SampleRequest) -> Tensor:
    return torch.cat([sample_batch(model, drawing, indices)[-1] for indices in drawing.groups()])


@torch.no_grad()
def sample_batch(
    model: "DiffusionModel", drawing: SampleRequest, indices: range, every_step: bool = False
) -> list[Tensor]:
    """[n, channels, height, width] in 0..1 on the CPU, after the last step or after each."""
    frames = []
    for state in deque(_trajectory(model, drawing, indices), maxlen=None if every_step else 1):
        images = model.decode(state).float().cpu()[: drawing.count - indices.start]
        if drawing.original is not None and drawing.mask is not None:
            images = drawing.original.lerp(images, drawing.mask)  # an autoencoder does not give back what it took
        if not images.isfinite().all():
            raise TrainerError("The model drew pixels that are not finite.")
        frames.append((images / 2 + 0.5).clamp(0, 1))
    return frames


def _trajectory(model: "DiffusionModel", drawing: SampleRequest, indices: range) -> Iterator[Tensor]:
    sampling, device = drawing.sampling, model.device
    assert sampling.sampler and sampling.sample_steps

    def noise(purpose: Purpose, step: int = 0) -> Tensor:
        return _noise(drawing, indices, purpose, step, model.noise_shape).to(device)

    levels = model.objective.sampling_half_logsnrs(sampling.sample_steps, sampling.final_noise)
    levels = levels[-1 - max(1, round(drawing.strength * (len(levels) - 1))) :]
    level = torch.full([len(indices)], levels[0], device=device)
    denoise, noisy = _denoiser(model, drawing, indices), noise(Purpose.NOISE) * noisy_std(level)
    if drawing.original is not None:
        known = model.encode(drawing.original.to(device), torch.tensor([drawing.seed], device=device))
        if drawing.strength < 1:
            noisy = add_noise(known, noise(Purpose.NOISE), level)
        if drawing.mask is not None:
            denoise = inpaint(denoise, known, F.adaptive_max_pool2d(drawing.mask, list(known.shape[2:])).to(device))
    sampler = build_sampler(sampling.sampler, sampling.eta)
    return sampler(denoise, noisy, levels, lambda step: noise(Purpose.SAMPLER_NOISE, step))


def _denoiser(model: "DiffusionModel", drawing: SampleRequest, indices: range) -> Denoiser:
    turns = [0 if drawing.other_seed is not None else index // (drawing.columns or 1) for index in indices]
    labels = torch.tensor([drawing.labels[turn % len(drawing.labels)] for turn in turns], device=model.device)
    prompts = [drawing.prompts[turn % len(drawing.prompts)] for turn in turns]
    shown, sampling = torch.zeros_like(labels, dtype=torch.bool), drawing.sampling

    def of(each: "DiffusionModel", labels: Tensor, prompts: Sequence[str]) -> Denoiser:
        raw = each.objective.denoiser(each.conditioned(labels, prompts, shown))
        # A clamped loss leaves it to chance how far an estimate overshoots, and guidance would magnify that.
        return clip_to_pixels(raw) if each.settings.get("clamp_loss") and sampling.clip_sample else raw

    denoise = of(model, labels, prompts)
    if drawing.guide is not None:
        worse = of(drawing.guide, labels, prompts)
        denoise = apply_guidance(denoise, worse, drawing.autoguidance, sampling.guidance_interval)
    if sampling.guidance != 1:
        unlabelled = of(model, torch.full_like(labels, -1), [drawing.negative_prompt] * len(labels))
        denoise = apply_guidance(denoise, unlabelled, sampling.guidance, sampling.guidance_interval)
    return clip_to_pixels(denoise) if sampling.clip_sample else denoise


def _noise(drawing: SampleRequest, indices: range, purpose: Purpose, step: int, shape: Sequence[int]) -> Tensor:
    def of(seed: int, numbers: Tensor) -> Tensor:
        return normal(child_keys(root_key(seed, Purpose.SAMPLE, step), numbers), purpose, shape)

    numbers = torch.tensor(indices)
    if drawing.other_seed is None:
        return of(drawing.seed, numbers)
    # Along a quarter circle, where the noise keeps its variance. On a straight line it would halve.
    angle = (math.pi / 2 * numbers / max(1, drawing.count - 1)).reshape(-1, 1, 1, 1)
    return angle.cos() * of(drawing.seed, 0 * numbers) + angle.sin() * of(drawing.other_seed, 0 * numbers)
