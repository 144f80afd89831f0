"""The defaults for image to image, in pixels. docs/image-to-image.md has what they rest on."""

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.inputs import InputSpec, Task
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.objectives import usual_noise_shift
from ddpm_trainer.config.photographs import are_photographs

_INVENTING: FlatSettings = {"feature_loss": 0.5, "critic_loss": 0.15, "noise_shift": 3, "final_noise": 0.3}
_FEW_STEPS: FlatSettings = {"sampler": "ddim", "eta": 0.75, "sample_steps": 4}
_MORE_STEPS: FlatSettings = {"sample_steps": 10}

_WITH_PERCEPTUAL_LOSSES: dict[Task, FlatSettings] = {
    Task.PAIRS: _INVENTING,
    Task.INPAINT: _INVENTING,
    # A critic adds detail that is sharp and wrong. The network works on neighbourhoods, and so needs no token blocks.
    Task.UPSCALE: {"feature_loss": 3.0, "noise_shift": 6, "depth": 0},
}
"""These losses leave broad colours to the denoising loss, so colouring has no use for them."""

_COLOURING: FlatSettings = {"noise_shift": 12}  # broad colours are decided at the very highest noise

# The network's output is a small correction to the input, and the usual learning rate drowns it in noise.
_RATE_FACTOR = 0.5
_UPSCALING_RATE_FACTOR = 0.25


def gains_by_perceptual_losses(image: ImageSpec, inputs: InputSpec) -> bool:
    """Return whether a new model with these inputs gets the perceptual losses by default."""
    return are_photographs(image) and inputs.task in _WITH_PERCEPTUAL_LOSSES


def input_defaults(settings: Layer, image: ImageSpec, inputs: InputSpec, *, perceptual: bool) -> FlatSettings:
    """Return the defaults of a new model, to be laid under the settings. They are for flow matching."""
    if settings.flat.get("objective", "flow") != "flow":
        return {}
    if perceptual:
        training, sampling = _WITH_PERCEPTUAL_LOSSES[inputs.task], _FEW_STEPS
    elif inputs.task is Task.COLOUR:
        training, sampling = _COLOURING, _FEW_STEPS
    else:
        training, sampling = {}, _MORE_STEPS
    noise_shift = training.get("noise_shift", 1) * usual_noise_shift(image.side)
    return training | {"noise_shift": noise_shift} | ({} if "sampler" in settings.flat else sampling)


def rate_factor(inputs: InputSpec) -> float:
    """Return the factor on the learning rate of a model without inputs."""
    return _UPSCALING_RATE_FACTOR if inputs.task is Task.UPSCALE else _RATE_FACTOR
