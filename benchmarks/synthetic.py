"""Stand-ins for what a benchmark cannot download. They teach nothing."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet18

_CELLS = 4  # to a side
_CLASSES = ("even", "odd")


def write_images(folder: Path, count: int, side: int, seed: int = 0) -> Path:
    """Return a folder of smooth, random colour images in two classes. One that exists is left as it is."""
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        for name in _CLASSES:
            (partial / name).mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(seed).integers(0, 256, (count, _CELLS, _CELLS, 3), np.uint8)
        for number, cells in enumerate(colours):
            image = Image.fromarray(cells).resize((side, side), Image.Resampling.BICUBIC)
            image.save(partial / _CLASSES[number % len(_CLASSES)] / f"{number}.png")
        partial.rename(folder)
    return folder


def write_loss_network(folder: Path) -> Path:
    """Return a folder for --loss-network, with random weights. One that exists is left as it is."""
    if not folder.exists():
        folder.mkdir(parents=True)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            save_file(resnet18().state_dict(), folder / "model.safetensors")
    return folder


def write_autoencoder(folder: Path) -> Path:
    """Return a folder for --vae: a narrow one with random weights and the usual stride of 8."""
    if not folder.exists():
        from diffusers import AutoencoderTiny

        sizes = {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            AutoencoderTiny(num_encoder_blocks=[1] * 4, num_decoder_blocks=[1] * 4, **sizes).save_pretrained(folder)
    return folder


def write_features(folder: Path) -> Path:
    """Return a folder for --features: a small DINOv2 with random weights."""
    if not folder.exists():
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            Dinov2Model(Dinov2Config(initializer_range=0.2, **sizes)).save_pretrained(folder)
    return folder
