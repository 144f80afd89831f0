"""Pretrained networks that turn images into features. Images are uint8 [n, height, width, channels]."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import atomic_write, explaining_write_errors, make_folder
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.data.private_cache import private_folder
from ddpm_trainer.errors import TrainerError, first_line, import_extra

BATCH = 16
"""Images that go through the network at a time."""

_DINOV2 = "facebook/dinov2-small"
_DINOV2_SIDE = 224
_RESIZING = "bicubic, in 8 bits"  # for the cache, which may hold features that were resized otherwise
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

_Forward = Callable[[np.ndarray], Tensor]
"""RGB images -> features [n, dimensions]."""


def in_batches(array: np.ndarray) -> list[np.ndarray]:
    """Cut images, or their rows, into what goes through the network at a time."""
    return np.array_split(array, math.ceil(len(array) / BATCH))


class Extractor:
    """A feature network: "inception", "dinov2", or the name or folder of another DINOv2 model.

    DINOv2 sees the images enlarged to `side` pixels.
    """

    def __init__(self, name: str, device: torch.device, side: int = _DINOV2_SIDE) -> None:
        self.name = _DINOV2 if name == "dinov2" else name
        self._side = side
        try:
            self._network, self._forward = _load_inception() if name == "inception" else _load_dinov2(self.name, side)
        except (OSError, ValueError) as error:
            raise TrainerError(f"Cannot load {self.name}; is this machine offline? {first_line(error)}") from error
        self._network.to(device).eval()

    @torch.no_grad()
    def of_batch(self, images: np.ndarray) -> Tensor:
        """Return the features of one batch, [n, dimensions] on the CPU. Transparent images are laid on white."""
        pixels = torch.tensor(images)
        if pixels.shape[3] == 4:
            colour = pixels[..., :3].float()
            opacity = pixels[..., 3:] / 255
            pixels = torch.full_like(colour, 255).lerp(colour, opacity).round().byte()
        return self._forward(pixels.expand(-1, -1, -1, 3).numpy()).float().cpu()

    def of(self, batches: Iterable[np.ndarray], count: int) -> Tensor:
        """Return the features of all the batches. `count` is their number of images, for the progress bar."""
        features = []
        with ProgressBar("features", count, "image") as bar:
            for images in batches:
                features.append(self.of_batch(images))
                bar.advance(len(images))
        return torch.cat(features)

    def of_stored(self, pixels: np.ndarray, rows: np.ndarray, cache: Path) -> Tensor:
        """Return the features of `pixels[rows]`, computed once and then kept in the cache folder."""
        batches = in_batches(rows)
        with explaining_write_errors(cache):
            path = private_folder(cache) / "features" / f"{self._hash(pixels, batches)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return torch.from_numpy(np.load(path))
        features = self.of((pixels[batch] for batch in batches), len(rows))
        make_folder(path.parent)
        with atomic_write(path) as file:
            np.save(file, features.numpy())
        return features

    def _hash(self, pixels: np.ndarray, batches: list[np.ndarray]) -> str:
        """Hash all that the features depend on: the sizes, the network's weights and the pixels."""
        sizes = repr((*pixels.shape[1:], self._side, _RESIZING)).encode()
        weights = (parameter.detach().cpu().numpy().tobytes() for parameter in self._network.parameters())
        return hash_of_bytes(chain([sizes], weights, (pixels[batch].tobytes() for batch in batches)))


def _load_dinov2(name: str, side: int) -> tuple[torch.nn.Module, _Forward]:
    """Load DINOv2. Its feature is the class token, which Stein et al., 2023, arXiv 2306.04675, take at 224 pixels."""
    transformers = import_extra("transformers", "evaluation")
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != "dinov2":
        raise TrainerError(f"{name} is a {config.model_type} model, not DINOv2.")
    network = transformers.Dinov2Model.from_pretrained(name, dtype=torch.float32)

    def forward(images: np.ndarray) -> Tensor:
        # By Pillow and in 8 bits, as their dgm-eval does. Resizing in floats would move the features by a tenth.
        resized = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images]
        pixels = _for_network(np.stack([np.asarray(image) for image in resized]), network) / 255
        mean = pixels.new_tensor(_IMAGENET_MEAN)[:, None, None]
        std = pixels.new_tensor(_IMAGENET_STD)[:, None, None]
        return network((pixels - mean) / std).pooler_output

    return network, forward


def _load_inception() -> tuple[torch.nn.Module, _Forward]:
    """Load torch-fidelity's Inception v3, whose 2048 pooled features are those of FID."""
    module = import_extra("torch_fidelity.feature_extractor_inceptionv3", "evaluation")
    network = module.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    return network, lambda images: network(_for_network(images, network))[0]


def _for_network(images: np.ndarray, network: torch.nn.Module) -> Tensor:
    """Return images as uint8 [n, 3, height, width], on the network's device."""
    return rearrange(torch.tensor(images, device=next(network.parameters()).device), "n h w c -> n c h w")
