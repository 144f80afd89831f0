"""The defaults for image to image, in pixels. docs/image-to-image.md has what they rest on."""

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.inputs import InputSpec, Task
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.photographs import are_photographs

_INVENTING = {"feature_loss": 0.5, "critic_loss": 0.15, "noise_shift": 3.0, "final_noise": 0.3}

_WITH_PERCEPTUAL_LOSSES: dict[Task, FlatSettings] = {
    Task.PAIRS: _INVENTING,
    Task.INPAINT: _INVENTING,
    # A critic adds detail that is sharp and wrong. The network works on neighbourhoods, and so needs no token blocks.
    Task.UPSCALE: {"feature_loss": 3.0, "noise_shift": 6.0, "depth": 0},
}
"""These losses leave broad colours to the denoising loss, so colouring has no use for them."""

_STEPS_WITH_PERCEPTUAL_LOSSES = 4
_STEPS = 10

# The network's output is a small correction to the input, and the usual learning rate drowns it in noise.
_RATE_FACTOR = 0.5
_UPSCALING_RATE_FACTOR = 0.25


def gains_by_perceptual_losses(image: ImageSpec, inputs: InputSpec) -> bool:
    """Return whether a new model with these inputs gets the perceptual losses by default."""
    return are_photographs(image) and inputs.task in _WITH_PERCEPTUAL_LOSSES


def input_defaults(settings: Layer, image: ImageSpec, inputs: InputSpec, *, perceptual: bool) -> FlatSettings:
    """Return the defaults of a new model, to be laid under the settings."""
    defaults = _WITH_PERCEPTUAL_LOSSES[inputs.task] if perceptual else {}
    if settings.flat.keys() & {"sampler", "objective"}:
        return defaults
    return defaults | {"sample_steps": _STEPS_WITH_PERCEPTUAL_LOSSES if perceptual else _STEPS}


def rate_factor(inputs: InputSpec) -> float:
    """Return the factor on the learning rate of a model without inputs."""
    return _UPSCALING_RATE_FACTOR if inputs.task is Task.UPSCALE else _RATE_FACTOR
