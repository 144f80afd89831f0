"""Pretrained networks that turn images into features. Images are uint8 [n, height, width, channels]."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.errors import TrainerError, first_line, import_extra

_DINOV2, _DINOV2_SIDE = "facebook/dinov2-small", 224
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 16


class Extractor:
    def __init__(self, name: str, device: torch.device, side: int = _DINOV2_SIDE) -> None:
        """DINOv2 sees the images enlarged to `side` pixels."""
        self.name, self._device, self._side = _DINOV2 if name == "dinov2" else name, device, side
        try:
            self._network, self._apply = _inception() if name == "inception" else _dinov2(self.name, side)
        except (OSError, ValueError) as error:
            raise TrainerError(f"Cannot load {self.name}; is this machine offline? {first_line(error)}") from error
        self._network.to(device).eval()

    @torch.no_grad()
    def of_batch(self, images: np.ndarray) -> Tensor:
        pixels = rearrange(torch.tensor(images, device=self._device), "n h w c -> n c h w").float()
        if pixels.shape[1] == 4:
            pixels = torch.full_like(pixels[:, :3], 255).lerp(pixels[:, :3], pixels[:, 3:] / 255)
        return self._apply(pixels.expand(-1, 3, -1, -1)).float().cpu()

    def of(self, batches: Iterable[np.ndarray], count: int) -> Tensor:
        features = []
        with ProgressBar("features", count, "image") as bar:
            for images in batches:
                features.append(self.of_batch(images))
                bar.advance(len(images))
        return torch.cat(features)

    def of_stored(self, pixels: np.ndarray, rows: np.ndarray, cache: Path) -> Tensor:
        """Kept in the cache folder, under a hash of the pixels and of the network's weights."""
        batches = np.array_split(rows, -(-len(rows) // BATCH))
        digest = hashlib.sha256(repr((*pixels.shape[1:], self._side)).encode())
        for parameter in self._network.parameters():
            digest.update(parameter.detach().cpu().numpy().tobytes())
        for batch in batches:
            digest.update(pixels[batch].tobytes())
        path = cache / "features" / f"{digest.hexdigest()[:32]}.npy"
        with suppress(OSError, ValueError, EOFError):
            return torch.from_numpy(np.load(path))
        features = self.of((pixels[batch] for batch in batches), len(rows))
        make_folder(path.parent)
        with atomic_write(path) as file:
            np.save(file, features.numpy())
        return features


def _dinov2(name: str, side: int) -> tuple[torch.nn.Module, Callable[[Tensor], Tensor]]:
    """The class token, which Stein et al., 2023, arXiv 2306.04675, take at 224 pixels."""
    transformers = import_extra("transformers", "evaluation")
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != "dinov2":
        raise TrainerError(f"{name} is a {config.model_type} model, not DINOv2.")
    network = transformers.Dinov2Model.from_pretrained(name, dtype=torch.float32)

    def apply(pixels: Tensor) -> Tensor:
        resized = F.interpolate(pixels / 255, (side, side), mode="bicubic", antialias=True).clamp(0, 1)
        mean, deviation = (pixels.new_tensor(each)[:, None, None] for each in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
        return network((resized - mean) / deviation).pooler_output

    return network, apply


def _inception() -> tuple[torch.nn.Module, Callable[[Tensor], Tensor]]:
    module = import_extra("torch_fidelity.feature_extractor_inceptionv3", "evaluation")
    network = module.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    return network, lambda pixels: network(pixels.round().to(torch.uint8))[0]
