"""`sample --save-noise`: the inputs from which an ONNX export gives the images that `sample` gives."""

from typing import Any, BinaryIO

import numpy as np
import torch

from ddpm_trainer.core.randomness import Purpose
from ddpm_trainer.export.recurrence import recurrence_of
from ddpm_trainer.models.sampling import Model, SampleRequest, noise_for


def save_noise(model: Model, request: SampleRequest, file: BinaryIO) -> None:
    """Write an .npz file with "noise", and with "label" and "step_noise" if the graph would take them."""
    indices = range(request.count)
    shape = model.codec.encoded_shape((model.spec.image.channels, *(request.image_size or model.spec.image.image_size)))
    tensors = {"noise": noise_for(request, indices, Purpose.NOISE, 0, shape)}
    if (labels := request.condition_of(indices).class_ids) is not None:
        tensors["label"] = labels
    if steps := range(recurrence_of(model, request).noisy_steps):
        of_steps = [noise_for(request, indices, Purpose.SAMPLER_NOISE, step, shape) for step in steps]
        tensors["step_noise"] = torch.stack(of_steps)
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    np.savez(file, **arrays)
