"""The defaults for image to image, in pixels. docs/image-to-image.md has what they rest on."""

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.inputs import InputSpec
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.photographs import are_photographs


def gains_by_perceptual_losses(image: ImageSpec, inputs: InputSpec) -> bool:
    """Return whether a new model with these inputs gets the perceptual losses by default."""
    return are_photographs(image)


def input_defaults(settings: Layer, image: ImageSpec, inputs: InputSpec, *, perceptual: bool) -> FlatSettings:
    """Return the defaults of a new model, to be laid under the settings."""
    return {"feature_loss": 0.5} if perceptual else {}
