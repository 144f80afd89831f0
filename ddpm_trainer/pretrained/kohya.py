"""LoRA files in the format of kohya's sd-scripts, which ComfyUI and A1111 load.

Each adapted layer has three tensors under one name: `.lora_down.weight`, `.lora_up.weight` and `.alpha`. It adds
alpha / rank * up(down(x)) to the layer's output. A name is the component's prefix and the layer's path, with
underscores for dots.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.families.base import ADAPTER, adapted_layers
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.lora import ending_of
from ddpm_trainer.pretrained.single_file import read_header

_DOWN, _UP, _ALPHA = "lora_down.weight", "lora_up.weight", "alpha"

_SD_2_TEXT_WIDTH = 1024

# What the original code calls the layers outside the blocks, and those inside a residual block.
_LDM_OUTER_NAMES = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_LDM_RESNET_NAMES = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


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
        return any(component != "unet" for component, _ in self.adapters)


def write_lora_file(family: StableDiffusion, spec: ModelSpec, base_name: str, path: Path) -> None:
    """Write the pipeline's adapters in fp32."""
    tensors = {}
    for component in family.kohya_prefixes:
        for layer_path, layer in adapted_layers(getattr(family.pipeline, component)).items():
            name = _name_of(family, component, layer_path, ldm_names=family.kohya_has_ldm_names)
            tensors[f"{name}.{_DOWN}"] = layer.lora_A[ADAPTER].weight.detach().float().contiguous()
            tensors[f"{name}.{_UP}"] = layer.lora_B[ADAPTER].weight.detach().float().contiguous()
            tensors[f"{name}.{_ALPHA}"] = torch.tensor(float(layer.lora_alpha[ADAPTER]))
    path.write_bytes(save(tensors, _metadata(family, spec, base_name, path.stem)))


def read_lora_file(path: Path, family: StableDiffusion) -> LoraFile:
    """Return a file's adapters for a pipeline that has none yet. Refuse one that holds anything else."""
    names = read_header(path).shapes
    if not any(name.endswith(_DOWN) for name in names):
        raise TrainerError(f"{path} is not a LoRA in kohya's format: no tensor's name ends in {_DOWN}.")
    if others := [name for name in names if name.partition(".")[2] not in (_DOWN, _UP, _ALPHA)]:
        raise TrainerError(f"{path} holds more than plain LoRA, such as {others[0]}. DoRA and LyCORIS are not read.")

    tensors = load_file(path)
    layers = _layers_by_name(family)
    adapters = {}
    for name in dict.fromkeys(key.partition(".")[0] for key in tensors):
        down, up = tensors.get(f"{name}.{_DOWN}"), tensors.get(f"{name}.{_UP}")
        if down is None or up is None:
            raise TrainerError(f"{path} has only a part of the adapter {name}.")
        if name not in layers or not _fits(down, up, _weight_at(family, *layers[name])):
            raise TrainerError(f"{path} is for another kind of base: its {name} fits no layer of this one.")
        alpha = float(tensors.get(f"{name}.{_ALPHA}", 0)) or len(down)  # kohya reads none, or 0, as the rank
        adapters[layers[name]] = Adapter(down.float(), up.float(), alpha)
    return LoraFile(adapters)


@torch.no_grad()
def load_adapters(family: StableDiffusion, file: LoraFile) -> None:
    """Make the pipeline's new adapters compute what the file's do, whatever the rank and alpha of each of those.

    Any further ranks and layers stay as they were made, with no effect until they train.
    """
    for (component, path), adapter in file.adapters.items():
        layer: Any = getattr(family.pipeline, component).get_submodule(path)
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        factor = adapter.alpha / adapter.rank / layer.scaling[ADAPTER]
        down[: adapter.rank] = adapter.down.reshape(adapter.rank, *down.shape[1:])
        up[:, : adapter.rank] = factor * adapter.up.reshape(len(up), adapter.rank, *up.shape[2:])


def _fits(down: Tensor, up: Tensor, weight: Tensor) -> bool:
    """Return whether up @ down has a weight's shape. A 1x1 convolution and a linear layer count as the same."""
    rank = len(down)
    return down.numel() == rank * weight[0].numel() and up.shape[:2] == (len(weight), rank) == up.flatten(1).shape


def _weight_at(family: StableDiffusion, component: str, path: str) -> Tensor:
    return getattr(family.pipeline, component).get_submodule(path).weight


def _layers_by_name(family: StableDiffusion) -> dict[str, tuple[str, str]]:
    """Return the component and path of each layer that can be adapted. Trainers use both namings of the U-Net."""
    return {
        _name_of(family, component, path, ldm_names=ldm_names): (component, path)
        for component in family.kohya_prefixes
        for path, layer in getattr(family.pipeline, component).named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        for ldm_names in (False, True)
    }


def _name_of(family: StableDiffusion, component: str, path: str, *, ldm_names: bool) -> str:
    if component == "unet":
        path = ldm_path(path, family.pipeline.unet) if ldm_names else path
    elif path.startswith("encoder."):
        path = f"text_model.{path}"  # the level that transformers 5 has dropped from CLIPTextModel
    return f"{family.kohya_prefixes[component]}_{path.replace('.', '_')}"


def ldm_path(path: str, unet: Any) -> str:
    """Return the original code's path for a linear or convolutional layer of a diffusers U-Net.

    That code numbers the blocks of each half straight through, and then the parts of each block: a residual block,
    any attention, and any upsampler. A downsampler is a block by itself.
    """
    if path in _LDM_OUTER_NAMES:
        return _LDM_OUTER_NAMES[path]
    match = re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+)\.(\d+)\.(.+)", path)
    assert match, path
    half, stage, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    per_stage = unet.config.layers_per_block + 1
    if kind == "downsamplers":
        return f"input_blocks.{per_stage * (stage + 1)}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{per_stage * (stage + 1) - 1}.{1 + hasattr(unet.up_blocks[stage], 'attentions')}.conv"
    part, rest = (0, _LDM_RESNET_NAMES[rest]) if kind == "resnets" else (1, rest)
    if half == "mid":
        return f"middle_block.{2 * index + part}.{rest}"
    block = per_stage * stage + index
    return f"input_blocks.{1 + block}.{part}.{rest}" if half == "down" else f"output_blocks.{block}.{part}.{rest}"


def _metadata(family: StableDiffusion, spec: ModelSpec, base_name: str, title: str) -> dict[str, str]:
    """Return what other tools show of a LoRA, and sort it by: kohya's keys, and those of Stability's ModelSpec."""
    assert spec.lora and spec.conditioning.text
    predicts_v = family.prediction == "v"
    is_v2 = family.pipeline.unet.config.cross_attention_dim == _SD_2_TEXT_WIDTH
    if isinstance(family, StableDiffusionXL):
        version, architecture = "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
    elif is_v2:
        version, architecture = "sd_v2", f"stable-diffusion-v2-{'768-v' if predicts_v else '512'}"
    else:
        version, architecture = "sd_v1", "stable-diffusion-v1"
    height, width = spec.image.image_size
    metadata = {
        "format": "pt",
        "ss_network_module": "networks.lora",
        "ss_network_dim": spec.lora.lora_rank,
        "ss_network_alpha": spec.lora.lora_alpha,
        "ss_base_model_version": f"{version}_v" if predicts_v and version.startswith("sd_") else version,
        "ss_v2": is_v2,
        "ss_sd_model_name": base_name,
        "ss_resolution": (width, height),
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": "ddpm-trainer",
        "modelspec.title": spec.conditioning.text.trigger or title,
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.prediction_type": "v" if predicts_v else "epsilon",
        "modelspec.trigger_phrase": spec.conditioning.text.trigger,
    }
    return {key: str(value) for key, value in metadata.items() if value is not None}
