"""Finding the layers that peft has adapted."""

import re
from typing import Any

from torch import nn

from ddpm_trainer.errors import import_extra

ADAPTER = "default"
"""peft's name for a layer's only adapter."""


def adapted_layers(module: nn.Module) -> dict[str, Any]:
    """Return the layers whose adapters train, by their paths in the module."""
    kind = import_extra("peft.tuners.lora", "pretrained").LoraLayer
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, kind)}
    return {path: layer for path, layer in layers.items() if layer.lora_A[ADAPTER].weight.requires_grad}


def ending_of(path: str) -> str:
    """Return the last word of a layer's path, with any number after it, as in to_out.0."""
    return re.findall(r"\w+(?:\.\d+)?", path)[-1]
