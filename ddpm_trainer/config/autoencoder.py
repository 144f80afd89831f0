"""Settings of training in the latents of a frozen autoencoder."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveInt

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, Follows, PathText, Section


class AutoencoderOptions(Section):
    """Latents"""

    vae: PathText | None = None
    """Train in the latents of this diffusers AutoencoderKL or AutoencoderTiny, by hub name or folder, such as
    stabilityai/sd-vae-ft-mse. --image-size is still in pixels, and is 256 by default."""
    vae_revision: Annotated[str | None, DERIVED, Follows("vae")] = None
    vae_fingerprint: Annotated[str | None, Field(title="the autoencoder (--vae)"), FIXED, DERIVED] = None
    latent_stride: Annotated[PositiveInt | None, DERIVED] = None
    latent_mean: Annotated[tuple[float, ...] | None, DERIVED] = None
    latent_std: Annotated[tuple[float, ...] | None, DERIVED] = None


@dataclass(frozen=True)
class AutoencoderSpec:
    """The autoencoder of one of our own networks, and the statistics of the training set's latents."""

    location: str
    revision: str | None
    """The hub's commit. A folder has none."""
    fingerprint: str
    stride: int
    """The pixels to a side of one latent position."""
    mean: tuple[float, ...]
    """Of each channel, as is `std`."""
    std: tuple[float, ...]

    def latents_of(self, image: ImageSpec) -> ImageSpec:
        """Return the form of an image's latents."""
        height, width = image.image_size
        return replace(image, image_size=(height // self.stride, width // self.stride), channels=len(self.mean))

    def to_flat(self) -> FlatSettings:
        return plain(
            vae=self.location,
            vae_revision=self.revision,
            vae_fingerprint=self.fingerprint,
            latent_stride=self.stride,
            latent_mean=self.mean,
            latent_std=self.std,
        )


def resolve_autoencoder(options: AutoencoderOptions) -> AutoencoderSpec | None:
    """Return the autoencoder, from options that include what was found in it and in the data's latents."""
    if not (options.vae and options.vae_fingerprint and options.latent_stride):
        return None
    assert options.latent_mean and options.latent_std
    return AutoencoderSpec(
        options.vae,
        options.vae_revision,
        options.vae_fingerprint,
        options.latent_stride,
        options.latent_mean,
        options.latent_std,
    )
