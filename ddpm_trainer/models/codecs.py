"""Codecs: between images in -1..1 and the space in which noise is added."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, normal
from ddpm_trainer.models.backbones import Part

Shape = tuple[int, int, int]
"""Channels, height and width."""

_PIXELS_AT_ONCE = 2**17  # Stable Diffusion's decoder needs about 0.7 GB for these
_LATENTS_IN_A_TILE = 48  # to a side
_STD_OF_PIXELS = 0.5  # about that of photographs in -1..1, which the objectives' noise levels suit


class Codec(Part, ABC):
    """A frozen map from images to what is diffused, and back."""

    stride = 1
    """The pixels to a side of one position of the clean form."""

    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        """Return the clean form of each image. Any randomness comes from its key."""
        return self.finish(self.precompute(images), keys)

    def encode_batch(self, batch: Batch) -> Tensor:
        """Return the clean form of a batch's images, from what the store has kept if it has."""
        return self.finish(
            self.precompute(batch.images) if batch.precomputed is None else batch.precomputed, batch.keys
        )

    def precompute(self, images: Tensor) -> Tensor:
        """Return the part of the encoding that depends on the images alone, and so can be computed once."""
        return images

    def finish(self, precomputed: Tensor, keys: Tensor) -> Tensor:
        """Return the clean form, from what `precompute` gave."""
        return precomputed

    @abstractmethod
    def decode(self, clean: Tensor) -> Tensor:
        """Return images in about -1..1."""

    @abstractmethod
    def encoded_shape(self, image_shape: Shape) -> Shape:
        """Return the shape of an image's clean form."""


class Identity(Codec):
    """Diffusion in pixels."""

    def decode(self, clean: Tensor) -> Tensor:
        return clean

    def encoded_shape(self, image_shape: Shape) -> Shape:
        return image_shape


class Autoencoder(Codec):
    """Diffusion in the latents of a pipeline's AutoencoderKL, as the pipeline scales them."""

    moments = 2
    """The numbers that `precompute` gives for each latent value."""

    def __init__(self, vae: Any, stride: int) -> None:
        """`stride` is the number of pixels to a side of one latent position."""
        self.vae = vae
        self.stride = stride

    def precompute(self, images: Tensor) -> Tensor:
        """Return the posterior's mean and standard deviation, joined along the channels."""
        with torch.autocast(images.device.type, enabled=False):  # these autoencoders overflow in fp16
            posterior = self.vae.encode(images).latent_dist
        return torch.cat([posterior.mean, posterior.std], dim=1)

    def finish(self, precomputed: Tensor, keys: Tensor) -> Tensor:
        mean, std = precomputed.chunk(2, dim=1)
        return (mean + std * normal(keys, Purpose.LATENT, mean.shape[1:])) * self.vae.config.scaling_factor

    def decode(self, clean: Tensor) -> Tensor:
        """Return the images. If a GPU has no room for that, as beside SDXL on 8 GB, they are decoded in tiles."""
        latents = clean.float() / self.vae.config.scaling_factor
        with torch.autocast(clean.device.type, enabled=False):
            with suppress(torch.OutOfMemoryError):
                return self.vae.decode(latents).sample
            self.vae.tile_latent_min_size = _LATENTS_IN_A_TILE
            self.vae.tile_sample_min_size = _LATENTS_IN_A_TILE * self.stride
            return self.vae.tiled_decode(latents).sample

    def encoded_shape(self, image_shape: Shape) -> Shape:
        _, height, width = image_shape
        return self.vae.config.latent_channels, height // self.stride, width // self.stride

    def modules(self) -> dict[str, nn.Module]:
        return {"vae": self.vae}


class StandardisedLatents(Codec):
    """Diffusion in the latents of an AutoencoderKL or an AutoencoderTiny, with each channel spread as pixels are.

    The autoencoder is not among `modules`, which keeps it out of checkpoints. It follows its inputs to their device.
    """

    def __init__(self, vae: Any, spec: AutoencoderOptions) -> None:
        self._vae = vae
        self.stride = spec.latent_stride
        self._statistics = nn.Module()  # a module, so that it goes to the model's device
        for name, values in (("mean", spec.latent_mean), ("std", spec.latent_std)):
            self._statistics.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def precompute(self, images: Tensor) -> Tensor:
        return raw_latents(self._vae, images)

    def finish(self, precomputed: Tensor, keys: Tensor) -> Tensor:
        mean, std = self._statistics.buffers()
        return (precomputed - mean) / std * _STD_OF_PIXELS

    @torch.no_grad()
    def decode(self, clean: Tensor) -> Tensor:
        mean, std = self._statistics.buffers()
        latents = clean.float() / _STD_OF_PIXELS * std + mean
        slices = latents.split(images_at_once(*(self.stride * side for side in clean.shape[2:])))
        with torch.autocast(clean.device.type, enabled=False):
            return torch.cat([self._vae.to(clean.device).decode(part).sample for part in slices])

    def encoded_shape(self, image_shape: Shape) -> Shape:
        _, height, width = image_shape
        return self._vae.config.latent_channels, height // self.stride, width // self.stride

    def modules(self) -> dict[str, nn.Module]:
        return {"latent_statistics": self._statistics}


def images_at_once(height: int, width: int) -> int:
    """Return how many images of that size go through an autoencoder together."""
    return max(1, _PIXELS_AT_ONCE // (height * width))


@torch.no_grad()
def raw_latents(vae: Any, images: Tensor) -> Tensor:
    """Return the autoencoder's own latents. Of a posterior that is the mean, since its spread is next to nothing."""
    with torch.autocast(images.device.type, enabled=False):  # these autoencoders overflow in fp16
        encoded = vae.to(images.device).encode(images)
    return encoded.latent_dist.mean if "latent_dist" in encoded else encoded.latents
