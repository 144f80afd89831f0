"""Stand-ins for what a benchmark cannot download. They cost the same time as the real things, and teach nothing."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision.models import resnet18

_CELLS = 4  # to a side
_CLASSES = ("even", "odd")


def write_images(folder: Path, count: int, side: int) -> Path:
    """Return a folder of smooth, random colour images in two classes. One that exists is left as it is."""
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        for name in _CLASSES:
            (partial / name).mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(0).integers(0, 256, (count, _CELLS, _CELLS, 3), np.uint8)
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
