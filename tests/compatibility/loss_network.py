"""A ResNet-18 with made-up weights, which is too large to commit.

A run stores the hash of its file, so every byte here is our own: no library's generator or file writer has a say.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import torch
from torchvision.models import resnet18


def _values(name, shape):
    if len(shape) < 2:
        return np.full(shape, name.endswith(("weight", "running_var")), "<f4")
    numbers = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
    return (numbers / (64 * math.isqrt(math.prod(shape[1:])))).astype("<f4")  # about He's scale


def write_loss_network(folder):
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in sorted(resnet18().state_dict().items())}
    header, content = {}, bytearray()
    for name, shape in shapes.items():
        start = len(content)
        content += _values(name, shape).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(content)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content)
