"""Reading a LoRA file of any trainer, to go on training it.

Each adapted layer has a `down` and an `up` matrix, and adds alpha / rank * up(down(x)) to its output. Formats differ in
what they call the layers and the two halves, and in where they keep alpha.
"""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.pretrained.families.base import ADAPTER
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.text_to_image import TextToImage, stored_path
from ddpm_trainer.pretrained.kohya import kohya_names
from ddpm_trainer.pretrained.lora import ending_of
from ddpm_trainer.pretrained.stored import read_header

# The layer and the part, as kohya, peft and diffusers before peft name them.
_KEY = re.compile(
    r"(?P<layer>.+?)(?:\.(?P<alpha>alpha)|[._]lora(?:_linear_layer)?[._](?P<half>down|up|A|B)(?:\.default)?\.weight)"
)
_HALVES = {"down": "down", "A": "down", "up": "up", "B": "up"}


class Adapter(NamedTuple):
    """One layer's adapter, as a file has it."""

    down: Tensor
    """[rank, inputs, ...]"""
    up: Tensor
    """[outputs, rank, ...]"""
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)


class LoraFile(NamedTuple):
    """The adapters of a file, by the component and the path of the layers that they belong to."""

    adapters: dict[tuple[str, str], Adapter]
    clip_skip: int | None
    """As it was trained, if the file says."""

    @property
    def widest(self) -> Adapter:
        """One of the adapters of the highest rank."""
        return max(self.adapters.values(), key=lambda adapter: adapter.rank)

    @property
    def targets(self) -> tuple[str, ...]:
        """The --lora-targets that reach all of its layers."""
        return tuple(sorted({ending_of(path) for _, path in self.adapters}))

    @property
    def adapts_text(self) -> bool:
        return any(component.startswith("text_encoder") for component, _ in self.adapters)


def read_lora_file(path: Path, family: TextToImage) -> LoraFile:
    """Return the adapters in a file, or in an export's folder, for a pipeline that has none yet."""
    if path.is_dir():
        if len(files := sorted(path.glob("*.safetensors"))) != 1:
            raise TrainerError(f"{path} has {len(files)} .safetensors files. Give --from-lora the LoRA's own.")
        path = files[0]
    header = read_header(path)
    if not any((key := _KEY.fullmatch(name)) and key["half"] for name in header.shapes):
        raise TrainerError(f"{path} is not a LoRA in kohya's format or in diffusers'. LyCORIS files are not read.")
    if others := [name for name in header.shapes if not _KEY.fullmatch(name)]:
        raise TrainerError(f"{path} holds more than plain LoRA, such as {others[0]}. DoRA and LyCORIS are not read.")

    config = json.loads(header.metadata.get("lora_adapter_metadata", "{}"))
    layers, adapters = _layers_by_name(family), {}
    for name, parts in _parts_by_layer(path, family).items():
        if not {"down", "up"} <= parts.keys():
            raise TrainerError(f"{path} has only a part of the adapter {name}.")
        down, up = parts["down"].float(), parts["up"].float()
        if name not in layers or not _fits(down, up, _layer_at(family, *layers[name]).weight):
            raise TrainerError(f"{path} is for another kind of base: its {name} fits no layer of this one.")
        alpha = float(parts.get("alpha", 0)) or _alpha_in(config, *layers[name], rank=len(down))
        adapters[layers[name]] = Adapter(down, up, alpha)
    clip_skip = header.metadata.get("ss_clip_skip", "")
    return LoraFile(adapters, int(clip_skip) if clip_skip.isdecimal() else None)


@torch.no_grad()
def load_adapters(family: TextToImage, file: LoraFile) -> None:
    """Make the pipeline's new adapters compute what the file's do, whatever the rank and alpha of each of those.

    Any further ranks and layers stay as they were made, with no effect until they train.
    """
    for (component, path), adapter in file.adapters.items():
        layer = _layer_at(family, component, path)
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        factor = adapter.alpha / adapter.rank / layer.scaling[ADAPTER]
        down[: adapter.rank] = adapter.down.reshape(adapter.rank, *down.shape[1:])
        up[:, : adapter.rank] = factor * adapter.up.reshape(len(up), adapter.rank, *up.shape[2:])


def _parts_by_layer(path: Path, family: TextToImage) -> dict[str, dict[str, Tensor]]:
    """Return the down, the up and any alpha of each adapter, by the name of its layer."""
    tensors = load_file(path)
    if not isinstance(family, StableDiffusion):
        try:  # ai-toolkit and musubi-tuner write the original code's names, with some layers fused
            tensors = family.pipeline.lora_state_dict(tensors)
        except (ValueError, KeyError) as error:
            raise TrainerError(f"{path} is for another kind of base: {first_line(error)}") from error
    parts: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        key = _KEY.fullmatch(name)
        assert key, name
        layer = re.sub(r"\.processor\.to_out$", ".to_out.0", key["layer"]).replace(".processor.", ".")
        parts.setdefault(layer, {})[key["alpha"] or _HALVES[key["half"]]] = tensor
    if not parts:
        raise TrainerError(f"{path} is for another kind of base: none of its layers is one of this one's.")
    return parts


def _alpha_in(config: dict[str, Any], component: str, path: str, rank: int) -> float:
    """Return a layer's alpha by the settings of peft that diffusers stores. Without any, it is the rank."""
    patterns = config.get(f"{component}.alpha_pattern") or {}
    of_layer = (alpha for pattern, alpha in patterns.items() if f".{path}".endswith(f".{pattern}"))
    alpha = next(of_layer, config.get(f"{component}.lora_alpha", rank))
    return float(alpha) * (math.sqrt(rank) if config.get(f"{component}.use_rslora") else 1)


def _layers_by_name(family: TextToImage) -> dict[str, tuple[str, str]]:
    """Return the component and the path of each layer that can be adapted, by every name that files give it."""
    layers: dict[str, tuple[str, str]] = {}
    for component, module in family.adaptable.items():
        for path, layer in module.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                names = [f"{component}.{path}", f"{component}.{stored_path(component, path)}"]
                names += [path] if component == family.denoiser_name else []
                names += kohya_names(family, component, path) if isinstance(family, StableDiffusion) else []
                layers |= dict.fromkeys(names, (component, path))
    return layers


def _layer_at(family: TextToImage, component: str, path: str) -> Any:
    return family.adaptable[component].get_submodule(path)


def _fits(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    """Return whether up @ down has a weight's shape. A 1x1 convolution and a linear layer count as the same."""
    if down.ndim < 2 or up.ndim < 2:
        return False
    rank = len(down)
    return down.numel() == rank * weight[0].numel() and up.shape[:2] == (len(weight), rank) == up.flatten(1).shape
