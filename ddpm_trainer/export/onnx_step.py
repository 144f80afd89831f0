"""One turn of an exported sampler's loop, as a module that torch can trace for any number of images."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ddpm_trainer.config.inputs import WHITE, InputOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.data.images.picture import stretched
from ddpm_trainer.diffusion.guidance import clip_to_pixels
from ddpm_trainer.diffusion.process import Denoiser
from ddpm_trainer.export.recurrence import Call
from ddpm_trainer.models.backbones import ClosedForm
from ddpm_trainer.models.conditioning import keeping_the_input, of_inputs
from ddpm_trainer.models.diffusion_model import DiffusionModel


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
    lowest, highest = sampling.guidance_interval
    sigma = float(torch.tensor(-call.half_logsnr).sigmoid())
    weights = [call.of_noisy, call.of_clean, call.of_earlier_noisy, call.of_earlier_clean, call.of_fresh_noise]
    return [call.half_logsnr, sampling.guidance if lowest <= sigma <= highest else 1.0, *weights]


class SamplerStep(nn.Module):
    """Calls the denoiser once, and forms the sum that follows. A `closed_form` stands in for the whole backbone."""

    def __init__(self, model: DiffusionModel, closed_form: ClosedForm | None) -> None:
        super().__init__()
        self.model = model
        self._closed_form = closed_form
        if (inputs := model.spec.conditioning.inputs) and inputs.factor > 1:
            self._down, self._across = (_bicubic(side // inputs.factor, side) for side in model.spec.image.image_size)

    def forward(self, state: State, given: dict[str, Tensor], fresh_noise: Tensor, row: Tensor) -> State:
        """`given` holds the graph's inputs "label", "input" and "mask", as far as the model has them."""
        noisy, inputs = state.noisy, self.model.spec.conditioning.inputs
        half_logsnr, guidance, *weights = row.unbind()
        condition = Condition(class_ids=given.get("label"))
        if inputs:
            condition = condition.with_fields_of(self._of_inputs(given, inputs))

        clean = self._estimate(noisy, half_logsnr.expand(noisy.shape[0]), condition, guidance)
        terms = (noisy, clean, state.earlier_noisy, state.earlier_clean, fresh_noise)
        following = torch.stack([weight * term for weight, term in zip(weights, terms, strict=True)]).sum(0)
        images = keeping_the_input(following, condition, inputs) if inputs else following
        return State(following, noisy.clone(), clean, (images / 2 + 0.5).clamp(0, 1))

    def _estimate(self, noisy: Tensor, half_logsnr: Tensor, condition: Condition, guidance: Tensor) -> Tensor:
        """Return what `guided_denoiser` would, with the weight of guidance as data in place of a branch."""
        sampling = self.model.spec.sampling
        hide_none = torch.zeros_like(half_logsnr, dtype=torch.bool)
        clean = self._denoiser(condition, hide_none)(noisy, half_logsnr)
        if sampling.guidance != 1:
            clean = self._denoiser(condition, ~hide_none)(noisy, half_logsnr).lerp(clean, guidance)
        return clean.clamp(-1, 1) if sampling.clip_sample else clean

    def _denoiser(self, condition: Condition, hidden: Tensor) -> Denoiser:
        model = self.model

        def in_closed_form(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
            assert self._closed_form
            return self._closed_form(noisy, half_logsnr, model.conditioner.encode(condition, hidden))

        predict = model.predictor(condition, hidden, model.spec.sampling)
        denoise = in_closed_form if self._closed_form else model.objective.denoiser(predict)
        is_clipped = model.spec.objective.clamp_loss and model.spec.sampling.clip_sample
        return clip_to_pixels(denoise) if is_clipped else denoise

    def _of_inputs(self, given: dict[str, Tensor], spec: InputOptions) -> Condition:
        images = given["input"]
        if spec.factor > 1:  # as Pillow enlarges: across and then down, each time to whole bytes
            images = ((WHITE * images).round() @ self._across.T).round().clamp(0, WHITE)
            images = (self._down @ images).round().clamp(0, WHITE) / WHITE
        known = (given["mask"] <= 0.5).float() if "mask" in given else None
        return of_inputs(stretched(2 * images - 1, spec), known)


def _bicubic(before: int, after: int) -> Tensor:
    """Return the [after, before] matrix by which Pillow's bicubic filter resizes a line of pixels."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return torch.tensor(np.array(identity.resize((before, after), Image.Resampling.BICUBIC)))
