"""Any of our samplers as a table of coefficients, so that one small loop in another runtime can run it.

A sampler only ever forms weighted sums, with weights that depend on the noise levels alone. After each call

    clean = denoise(noisy, half_logsnr)

the next `noisy` is a sum of five images: this call's input and output, those of the call before, and fresh noise.
The weights are found by running the real sampler on one-hot vectors in place of images.
"""

from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.core.randomness import Purpose
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.sampling import Model, SampleRequest, final_state, noise_for, plan_samples

# Each call has three entries in a vector.
_NOISY, _CLEAN, _FRESH = range(3)
_ENTRIES = 3
_MOST_CALLS_IN_A_STEP = 2
_MOST_STEPS = 2000


class Call(NamedTuple):
    """One call of the denoiser, and the weights of the sum that follows it."""

    half_logsnr: float
    of_noisy: float
    of_clean: float
    of_earlier_noisy: float
    of_earlier_clean: float
    of_fresh_noise: float
    fresh_step: int
    """The sampler's own number for that fresh noise."""

    @property
    def weights(self) -> list[float]:
        return [self.of_noisy, self.of_clean, self.of_earlier_noisy, self.of_earlier_clean, self.of_fresh_noise]

    def is_within(self, interval: tuple[float, float]) -> bool:
        """Return whether its sigma lies in an interval of guidance."""
        return interval[0] <= float(torch.tensor(-self.half_logsnr).sigmoid()) <= interval[1]


class Recurrence(NamedTuple):
    """A whole sampler."""

    first_scale: float
    """The first `noisy` is standard normal noise times this."""
    calls: list[Call]

    @property
    def noisy_steps(self) -> int:
        """The number of steps up to the last that adds fresh noise. It is 0 for a deterministic sampler."""
        return max((call.fresh_step + 1 for call in self.calls if call.of_fresh_noise), default=0)


def recurrence_of(model: Model, request: SampleRequest) -> Recurrence:
    """Return what the request's sampler does with this model's noise levels."""
    stages = model.backbone.sampling_levels(model.objective, request.sampling, strength=1.0)
    steps = sum(len(levels[1:]) for levels in stages)
    if steps > _MOST_STEPS:
        raise TrainerError(f"An exported sampler takes up to {_MOST_STEPS} steps, not {steps}. Give --sample-steps.")
    size = _ENTRIES * (_MOST_CALLS_IN_A_STEP * steps + 1)
    half_logsnrs: list[float] = []
    sums: list[Tensor] = []
    fresh_steps: dict[int, int] = {}

    def one_hot(call: int, entry: int) -> Tensor:
        return (torch.arange(size, device=model.device) == _ENTRIES * call + entry).double().reshape(1, 1, 1, size)

    def denoise(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
        half_logsnrs.append(float(half_logsnr))
        sums.append(noisy.clone())
        noisy.copy_(one_hot(len(sums), _NOISY))  # later sums then name this one, and not all that it was made of
        return one_hot(len(sums), _CLEAN)

    def noise(purpose: Purpose, step: int) -> Tensor:
        fresh_steps[len(sums)] = step
        return one_hot(len(sums), _FRESH)  # the first noise belongs to a call 0, which is never made

    last = final_state(model, request, denoise, noise)
    first, *later = (vector.reshape(-1, _ENTRIES) for vector in (*sums, last))
    calls = []
    for number, (half_logsnr, weights) in enumerate(zip(half_logsnrs, later, strict=True), 1):
        now, before = weights[number].tolist(), weights[number - 1].tolist()
        if weights[: number - 1].any() or before[_FRESH]:
            raise TrainerError(f"--sampler {request.sampling.sampler} looks back too far to be exported.")
        of_images = (now[_NOISY], now[_CLEAN], before[_NOISY], before[_CLEAN], now[_FRESH])
        calls.append(Call(half_logsnr, *of_images, fresh_step=fresh_steps[number] if now[_FRESH] else 0))
    return Recurrence(float(first[0, _FRESH]), calls)


def own_recurrence(model: Model) -> Recurrence:
    """Return what the model's own sampler does, which is the same under any condition."""
    conditioning = model.spec.conditioning
    conditions = ConditionRequest(class_=list(conditioning.classes[:1]), input="any" if conditioning.inputs else None)
    return recurrence_of(model, plan_samples(model, 1, 0, model.spec.sampling, conditions))


def save_noise(model: Model, request: SampleRequest, file: BinaryIO) -> None:
    """Write an .npz file with "noise", and with "label" and "step_noise" if the graph would take them."""
    indices = range(request.count)
    shape = model.codec.encoded_shape((model.spec.image.shape[0], *(request.image_size or model.spec.image.image_size)))
    tensors = {"noise": noise_for(request, indices, Purpose.NOISE, 0, shape)}
    if (labels := request.condition_of(indices).class_ids) is not None:
        tensors["label"] = labels
    if steps := range(recurrence_of(model, request).noisy_steps):
        of_steps = [noise_for(request, indices, Purpose.SAMPLER_NOISE, step, shape) for step in steps]
        tensors["step_noise"] = torch.stack(of_steps)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    np.savez(file, **arrays)
