"""Pretrained networks that turn images into features. Images are uint8 [n, height, width, channels]."""

import io
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from ddpm_trainer.config.scores import INCEPTION, Protocol, is_inception
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import atomic_write, explaining_write_errors, make_folder
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.data.private_cache import private_folder
from ddpm_trainer.errors import TrainerError, first_line, import_extra

BATCH = 16
"""Images that go through the network at a time."""

_DINOV2 = "facebook/dinov2-small"
_DINOV2_SIDE = 224
_INCEPTION_SIZE = (299, 299)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

_Forward = Callable[[np.ndarray], Tensor]
"""RGB images -> features [n, dimensions]."""


def in_batches(array: np.ndarray) -> list[np.ndarray]:
    """Cut images, or their rows, into what goes through the network at a time."""
    return np.array_split(array, math.ceil(len(array) / BATCH))


class Extractor:
    """A feature network: "inception" or a file of its weights; "dinov2", or the name or folder of another DINOv2.

    DINOv2 sees the images enlarged to `side` pixels. A `protocol` asks for the very arithmetic of its reference code.
    """

    def __init__(
        self, name: str, device: torch.device, side: int = _DINOV2_SIDE, protocol: Protocol | None = None
    ) -> None:
        self.name = _DINOV2 if name == "dinov2" else name
        self.device = device
        self._method = repr((side, protocol in ("pytorch-fid", "fd-dinov2")))
        self._of_real_images: dict[str, Tensor] = {}
        """By the hash of each image."""
        if is_inception(name):
            self._network, self._forward = _load_inception(name, as_pytorch_fid=protocol == "pytorch-fid")
        else:
            self._network, self._forward = _load_dinov2(self.name, side, as_torch_hub=protocol == "fd-dinov2")
        self._network.to(device).eval()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that the features depend on besides the images, wherever the weights came from."""
        weights = (tensor.cpu().numpy().tobytes() for tensor in self._network.state_dict().values())
        return hash_of_bytes(chain([self._method.encode()], weights), digits=12)

    @torch.no_grad()
    def of_batch(self, images: np.ndarray) -> Tensor:
        """Return the features of one batch, [n, dimensions] on the CPU. Transparent images are laid on white."""
        pixels = torch.tensor(images)
        if pixels.shape[3] == 4:
            colour = pixels[..., :3].float()
            opacity = pixels[..., 3:] / 255
            pixels = torch.full_like(colour, 255).lerp(colour, opacity).round().byte()
        # A copy, since a class token is a view that would keep every other token of its batch in memory.
        return self._forward(pixels.expand(-1, -1, -1, 3).numpy()).to("cpu", torch.float32, copy=True)

    def of(self, batches: Iterable[np.ndarray], count: int) -> Tensor:
        """Return the features of all the batches. `count` is their number of images."""
        # One block, and not a list: each small tensor that is kept would pin large freed ones in the heap.
        features, done = torch.empty(0), 0
        with ProgressBar("features", count, "image") as bar:
            for images in batches:
                of_images = self.of_batch(images)
                features = features if done else torch.empty(count, of_images.shape[1])
                features[done : done + len(images)] = of_images
                done += len(images)
                bar.advance(len(images))
        return features[:done]

    def of_stored(self, pixels: np.ndarray, rows: np.ndarray, cache: Path) -> Tensor:
        """Return the features of `pixels[rows]`. Each image's are computed once, and then kept in the cache folder."""
        form = repr(pixels.shape[1:]).encode()
        hashes = [hash_of_bytes([form, image.tobytes()]) for batch in in_batches(rows) for image in pixels[batch]]
        if new := {name: row for name, row in zip(hashes, rows, strict=True) if name not in self._of_real_images}:
            file_name = hash_of_bytes(part.encode() for part in (self.fingerprint, *new))
            with explaining_write_errors(cache):
                path = private_folder(cache) / "features" / f"{file_name}.npy"
            features = self._read_or_compute(path, pixels, np.array(list(new.values())))
            self._of_real_images.update(zip(new, features, strict=True))
        return torch.stack([self._of_real_images[name] for name in hashes])

    def _read_or_compute(self, path: Path, pixels: np.ndarray, rows: np.ndarray) -> Tensor:
        with suppress(OSError, ValueError, EOFError):
            return torch.from_numpy(np.load(path))
        features = self.of((pixels[batch] for batch in in_batches(rows)), len(rows))
        make_folder(path.parent)
        with atomic_write(path) as file:
            np.save(file, features.numpy())
        return features


def _load_dinov2(name: str, side: int, *, as_torch_hub: bool) -> tuple[nn.Module, _Forward]:
    """Load DINOv2. Its feature is the class token, which Stein et al., 2023, arXiv 2306.04675, take at 224 pixels."""
    transformers = import_extra("transformers", "evaluation")
    transformers.utils.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type != "dinov2":
            raise TrainerError(f"{name} is a {config.model_type} model, not DINOv2.")
        network = transformers.Dinov2Model.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise TrainerError(
            f"Cannot load {name}. If this machine is offline, give --features a folder with that model's config.json "
            f"and model.safetensors. {first_line(error)}"
        ) from error
    if as_torch_hub:
        _resize_positions_as_torch_hub(network.embeddings, side // config.patch_size)

    def forward(images: np.ndarray) -> Tensor:
        # By Pillow and in 8 bits, as their dgm-eval does. Resizing in floats would move the features by a tenth.
        resized = [Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images]
        pixels = _for_network(np.stack([np.asarray(image) for image in resized]), network) / 255
        mean = pixels.new_tensor(_IMAGENET_MEAN)[:, None, None]
        std = pixels.new_tensor(_IMAGENET_STD)[:, None, None]
        return network((pixels - mean) / std).pooler_output

    return network, forward


@torch.no_grad()
def _resize_positions_as_torch_hub(embeddings: nn.Module, patches: int) -> None:
    """Give DINOv2 the position embeddings of its authors' code, through which published scores were computed.

    That code resizes them by the factor (patches + 0.1) / stored patches, and transformers to exactly `patches`.
    """
    of_class, of_patches = embeddings.get_parameter("position_embeddings").tensor_split([1], dim=1)
    stored = math.isqrt(of_patches.shape[1])
    if stored != patches:
        grid = rearrange(of_patches, "1 (h w) d -> 1 d h w", h=stored)
        grid = F.interpolate(grid, scale_factor=(patches + 0.1) / stored, mode="bicubic")
        embeddings.position_embeddings = nn.Parameter(torch.cat([of_class, rearrange(grid, "1 d h w -> 1 (h w) d")], 1))


def _load_inception(name: str, *, as_pytorch_fid: bool) -> tuple[nn.Module, _Forward]:
    """Load the Inception v3 of 2015, whose 2048 pooled features are those of FID.

    torch-fidelity and pytorch-fid have the same network and the same weights, and differ in how they prepare an image.
    The first keeps to the original, with TensorFlow 1's resizing, and the second uses torch's.
    """
    module = import_extra("torch_fidelity.feature_extractor_inceptionv3", "evaluation")
    # It would unpickle a file without restriction, so it is given one that holds nothing but the tensors.
    tensors = io.BytesIO()
    torch.save(_inception_weights(name, module.URL_INCEPTION_V3), tensors)
    tensors.seek(0)
    try:
        network = module.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], tensors)
    except (RuntimeError, TypeError) as error:
        raise TrainerError(
            f"{name} does not hold the weights of FID's Inception v3, which are those of pytorch-fid and "
            "torch-fidelity, and not torchvision's. For a DINOv2 model, give its folder."
        ) from error
    up_to_the_pooling = nn.Sequential(*network.children())[:-1]

    def forward(images: np.ndarray) -> Tensor:
        pixels = _for_network(images, network)
        if not as_pytorch_fid:
            return network(pixels)[0]
        return up_to_the_pooling(2 * F.interpolate(pixels / 255, _INCEPTION_SIZE, mode="bilinear") - 1).flatten(1)

    return network, forward


def _inception_weights(name: str, url: str) -> object:
    if name == INCEPTION:
        try:
            return torch.hub.load_state_dict_from_url(url, map_location="cpu", weights_only=True)
        except OSError as error:
            raise TrainerError(
                f"Cannot download Inception's weights: {first_line(error)}. If this machine is offline, fetch {url} "
                "on another, and give that file to --features."
            ) from error
    try:
        return load_file(name) if name.endswith(".safetensors") else torch.load(name, "cpu", weights_only=True)
    except Exception as error:  # each reader has many kinds of its own
        reason = "it is not a file of tensors alone" if Path(name).is_file() else "there is no such file"
        raise TrainerError(f"Cannot read --features {name}: {reason}.") from error


def _for_network(images: np.ndarray, network: nn.Module) -> Tensor:
    """Return images as uint8 [n, 3, height, width], on the network's device."""
    return rearrange(torch.tensor(images, device=next(network.parameters()).device), "n h w c -> n c h w")
