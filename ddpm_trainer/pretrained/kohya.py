"""LoRA files in the format of kohya's sd-scripts, which ComfyUI and A1111 load.

Each adapted layer has three tensors under one name: `.lora_down.weight`, `.lora_up.weight` and `.alpha`. It adds
alpha / rank * up(down(x)) to the layer's output. A name is the component's prefix and the layer's path, with
underscores for dots.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.pretrained.families.base import ADAPTER, adapted_layers
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.families.text_to_image import stored_path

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


def kohya_names(family: StableDiffusion, component: str, path: str) -> list[str]:
    """Return what files call a layer. Trainers use both namings of the U-Net."""
    return [_name_of(family, component, path, ldm_names=ldm_names) for ldm_names in (False, True)]


def _name_of(family: StableDiffusion, component: str, path: str, *, ldm_names: bool) -> str:
    if component == "unet" and ldm_names:
        path = ldm_path(path, family.denoiser)
    return f"{family.kohya_prefixes[component]}_{stored_path(component, path).replace('.', '_')}"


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
    predicts_v = spec.objective.prediction == "v"
    is_v2 = family.denoiser.config.cross_attention_dim == _SD_2_TEXT_WIDTH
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
        "ss_clip_skip": None if isinstance(family, StableDiffusionXL) else spec.conditioning.text.clip_skip,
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
