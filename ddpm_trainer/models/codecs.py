"""Codecs: between images in -1..1 and the space in which noise is added."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.core.randomness import Purpose, normal
from ddpm_trainer.models.parts import Part

Shape = tuple[int, int, int]
"""Channels, height and width."""


class Codec(Part, ABC):
    """A frozen map from images to what is diffused, and back."""

    @abstractmethod
    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        """Return the clean form of each image. Any randomness comes from its key."""

    @abstractmethod
    def decode(self, clean: Tensor) -> Tensor:
        """Return images in about -1..1."""

    @abstractmethod
    def encoded_shape(self, image_shape: Shape) -> Shape:
        """Return the shape of an image's clean form."""


class Identity(Codec):
    """Diffusion in pixels."""

    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        return images

    def decode(self, clean: Tensor) -> Tensor:
        return clean

    def encoded_shape(self, image_shape: Shape) -> Shape:
        return image_shape


class Autoencoder(Codec):
    """Diffusion in the latents of a diffusers AutoencoderKL."""

    def __init__(self, vae: Any, stride: int) -> None:
        """`stride` is the number of pixels to a side of one latent position."""
        self._vae = vae
        self._stride = stride

    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # these autoencoders overflow in fp16
            posterior = self._vae.encode(images).latent_dist
        latents = posterior.mean + posterior.std * normal(keys, Purpose.LATENT, posterior.mean.shape[1:])
        return latents * self._vae.config.scaling_factor

    def decode(self, clean: Tensor) -> Tensor:
        return self._vae.decode(clean / self._vae.config.scaling_factor).sample

    def encoded_shape(self, image_shape: Shape) -> Shape:
        _, height, width = image_shape
        return self._vae.config.latent_channels, height // self._stride, width // self._stride

    def modules(self) -> dict[str, nn.Module]:
        return {"vae": self._vae}
