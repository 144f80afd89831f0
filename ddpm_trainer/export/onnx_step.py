"""What an export traces: one call of the denoiser, or one whole turn of a sampler's loop."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ddpm_trainer.config.inputs import WHITE, InputOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.data.images.picture import stretched
from ddpm_trainer.export.recurrence import Call
from ddpm_trainer.models.backbones import ClosedForm
from ddpm_trainer.models.conditioning import keeping_the_input, of_inputs
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.palette import with_palette


class State(NamedTuple):
    """What the loop carries from one turn to the next. Each is [n, channels, height, width]."""

    noisy: Tensor
    earlier_noisy: Tensor
    earlier_clean: Tensor
    images: Tensor
    """`noisy` as pictures in 0..1. Those of the last turn are the samples."""


def row_of(call: Call, model: DiffusionModel) -> list[float]:
    """Return the numbers that one turn needs, in the order in which `SamplerStep` reads them."""
    sampling = model.spec.sampling
    return [call.half_logsnr, sampling.guidance if call.is_within(sampling.guidance_interval) else 1.0, *call.weights]


class Denoise(nn.Module):
    """Calls the denoiser once, without guidance. A `closed_form` stands in for the whole backbone."""

    def __init__(self, model: DiffusionModel, closed_form: ClosedForm | None) -> None:
        super().__init__()
        self.model = model
        self._closed_form = closed_form

    def forward(self, noisy: Tensor, half_logsnr: Tensor, given: dict[str, Tensor], hidden: Tensor) -> Tensor:
        """Return the clean images. The model is told nothing about the rows where `hidden` is true.

        `given` holds the sampler's first "noise" and, as far as the model has them, "label", "input" in -1..1 and
        "known".
        """
        model = self.model
        condition = Condition(
            class_ids=given.get("label"), input_images=given.get("input"), input_known=given.get("known")
        )
        condition = model.conditioner.completed(condition, given["noise"])
        if self._closed_form:
            clean = self._closed_form(noisy, half_logsnr, model.conditioner.encode(condition, hidden))
        else:
            predict = model.predictor(condition, hidden, model.spec.sampling)
            clean = model.objective.denoiser(predict)(noisy, half_logsnr)
        return clean.clamp(-1, 1) if model.spec.objective.clamp_loss and model.spec.sampling.clip_sample else clean


def probe_arguments(model: DiffusionModel, half_logsnr: float) -> tuple[Tensor, Tensor, dict[str, Tensor], Tensor]:
    """Return arguments of `Denoise` for one image. page/runtime.js makes the same, to check its own result."""

    def pattern(channels: int) -> Tensor:
        shape = (1, channels, *model.noise_shape[1:])
        return (torch.arange(math.prod(shape), dtype=torch.float64).sin() / 2).float().reshape(shape)

    conditioning, given = model.spec.conditioning, {"noise": pattern(model.noise_shape[0])}
    if conditioning.classes:
        given["label"] = torch.zeros(1, dtype=torch.int64)
    if inputs := conditioning.inputs:
        given |= {"input": pattern(inputs.condition_channels), "known": (pattern(1) > 0).float()}
    return pattern(model.noise_shape[0]), torch.tensor([half_logsnr]), given, torch.tensor([False])


class Palette(nn.Module):
    """Finishes images in -1..1 as pixel art."""

    def __init__(self, colours: int) -> None:
        super().__init__()
        self._colours = colours

    def forward(self, images: Tensor) -> Tensor:
        return with_palette(images, self._colours)


class SamplerStep(nn.Module):
    """Calls the guided denoiser once, and forms the sum that follows."""

    def __init__(self, model: DiffusionModel, closed_form: ClosedForm | None) -> None:
        super().__init__()
        self.denoise = Denoise(model, closed_form)
        self._spec = model.spec
        if (inputs := model.spec.conditioning.inputs) and inputs.factor > 1:
            self._down, self._across = (_bicubic(side // inputs.factor, side) for side in model.spec.image.image_size)

    def forward(self, state: State, given: dict[str, Tensor], fresh_noise: Tensor, row: Tensor) -> State:
        """`given` holds the graph's inputs "noise", "label", "input" and "mask", as far as the model has them."""
        noisy, inputs = state.noisy, self._spec.conditioning.inputs
        half_logsnr, guidance, *weights = row.unbind()
        if inputs:
            given = given | self._as_the_model_sees(given, inputs)

        clean = self._estimate(noisy, half_logsnr.expand(noisy.shape[0]), given, guidance)
        terms = (noisy, clean, state.earlier_noisy, state.earlier_clean, fresh_noise)
        following = torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)]).sum(0)
        images = following
        if inputs:
            images = keeping_the_input(following, of_inputs(given["input"], given["known"]), inputs)
        return State(following, noisy.clone(), clean, (images / 2 + 0.5).clamp(0, 1))

    def _estimate(self, noisy: Tensor, half_logsnr: Tensor, given: dict[str, Tensor], guidance: Tensor) -> Tensor:
        """Return what `guided_denoiser` would, with the weight of guidance as data in place of a branch."""
        sampling = self._spec.sampling
        hide_none = torch.zeros_like(half_logsnr, dtype=torch.bool)
        clean = self.denoise(noisy, half_logsnr, given, hide_none)
        if sampling.guidance != 1:
            clean = self.denoise(noisy, half_logsnr, given, ~hide_none).lerp(clean, guidance)
        return clean.clamp(-1, 1) if sampling.clip_sample else clean

    def _as_the_model_sees(self, given: dict[str, Tensor], spec: InputOptions) -> dict[str, Tensor]:
        images = given["input"]
        if spec.factor > 1:  # as Pillow enlarges: across and then down, each time to whole bytes
            images = ((WHITE * images).round() @ self._across.T).round().clamp(0, WHITE)
            images = (self._down @ images).round().clamp(0, WHITE) / WHITE
        known = (given["mask"] <= 0.5).float() if "mask" in given else torch.ones_like(images[:, :1])
        return {"input": stretched(2 * images - 1, spec), "known": known}


def _bicubic(before: int, after: int) -> Tensor:
    """Return the [after, before] matrix by which Pillow's bicubic filter resizes a line of pixels."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return torch.tensor(np.array(identity.resize((before, after), Image.Resampling.BICUBIC)))
