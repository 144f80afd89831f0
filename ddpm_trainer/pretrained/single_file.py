"""Models as one .safetensors file under the original code's names, as ComfyUI and A1111 keep them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.pretrained.families.base import PIPELINE_INDEX
from ddpm_trainer.pretrained.families.ddpm import scheduler_code
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.stored import Header, read_header, stored_dtype

_UNET, _VAE = "model.diffusion_model.", "first_stage_model."
_FIRST_CONVOLUTION = f"{_UNET}input_blocks.0.0.weight"
_LATENT_CHANNELS = 4
_SD_2_TEXT = "cond_stage_model.model."
_TEXT_PREFIXES = {
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
_EDM_MARKS = ("edm_vpred.sigma_max", "edm_mean")  # of CosXL and of Playground 2.5

# A layout is told by a part of some tensor's name. The first that matches counts.
_FAMILIES: dict[str, type[StableDiffusion]] = {
    "conditioner.embedders.1.model.": StableDiffusionXL,
    "cond_stage_model.transformer.": StableDiffusion,
    _SD_2_TEXT: StableDiffusion,
}
_TRANSFORMERS = {
    "double_stream_modulation_img.": "FLUX.2",
    "noise_refiner.": "Z-Image",
    "img_mod.1.": "Qwen-Image",
    "depth_conv.": "Sana",
    "conv_depth.": "Sana",
}
_OTHER_LAYOUTS = {
    "double_blocks.": "a Flux model",
    "joint_blocks.": "a Stable Diffusion 3 model",
    "conditioner.embedders.0.model.": "SDXL's refiner",
    "input_hint_block.": "a ControlNet",
    "input_blocks.": "a U-Net without its text encoder",
    "decoder.conv_in.": "an autoencoder alone",
}


def family_of_file(path: Path, *, has_config: bool) -> type[StableDiffusion]:
    """Return the family of a whole Stable Diffusion model. For any other file, say what it is."""
    header = read_header(path)
    kind = next((kind for part, kind in _FAMILIES.items() if header.mentions(part)), None)
    first = header.shapes.get(_FIRST_CONVOLUTION)
    if not first:  # a whole model may have a stray tensor of a LoRA that was merged into it
        _refuse_a_lora(header, path)
    if transformer := next((name for part, name in _TRANSFORMERS.items() if header.mentions(part)), None):
        raise TrainerError(
            f"{path} is a transformer of {transformer}. Give --base-config that model's diffusers pipeline, by name or "
            "path, for its text encoder and its autoencoder."
        )
    if not (kind and first):
        what = next((name for part, name in _OTHER_LAYOUTS.items() if header.mentions(part)), "of no known layout")
    elif first[1] != _LATENT_CHANNELS:
        what = f"a U-Net with {first[1]} input channels, as for inpainting"
    elif any(mark in header.shapes for mark in _EDM_MARKS):
        what = "trained with EDM's noise levels, as CosXL and Playground are"
    elif header.mentions(_SD_2_TEXT) and not has_config:
        raise TrainerError(
            f"{path} is Stable Diffusion 2, whose files do not say if they are for 512 px and predict the noise, or "
            "for 768 px and predict v. Give --base-config a diffusers pipeline of the right kind, by name or path."
        )
    else:
        return kind
    raise TrainerError(
        f"{path} is {what}. Supported are whole Stable Diffusion 1, 2 and XL models, the transformers of FLUX.2 klein, "
        "Z-Image, Qwen-Image and Sana, and our exports."
    )


def _refuse_a_lora(header: Header, path: Path) -> None:
    if header.mentions("lora_") or header.mentions(".lora."):
        raise TrainerError(f"{path} is a LoRA, not a whole model. To go on training it: --from BASE --from-lora FILE.")


def load_stable_diffusion(kind: type[StableDiffusion], path: Path, configs: Path) -> StableDiffusion:
    """Return the pipeline in a file. `configs` is the folder of one with the same layout; its weights are not read."""
    diffusers, header = import_extra("diffusers", "pretrained"), read_header(path)
    tensors = dict(_with_usual_name(name, tensor) for name, tensor in load_file(path).items())
    lacks_vae = not header.mentions(_VAE)
    with _explaining_a_misfit(path, configs):
        parts = {"unet": _load_model(diffusers.UNet2DConditionModel, _part(tensors, _UNET), configs, "unet")}
        if lacks_vae:
            parts["vae"] = diffusers.AutoencoderKL.from_config(diffusers.AutoencoderKL.load_config(configs / "vae"))
            for weight in parts["vae"].parameters():
                nn.init.zeros_(weight)
        else:
            parts["vae"] = _load_model(diffusers.AutoencoderKL, _part(tensors, _VAE), configs, "vae")
        for name in kind.kohya_prefixes.keys() - {"unet"}:
            parts[name] = _load_clip(_part(tensors, *_TEXT_PREFIXES[name]), configs, name)
        _refuse_missing_weights(parts, path)
        pipeline_class = getattr(diffusers, kind.class_names[0])
        pipeline = pipeline_class.from_pretrained(str(configs), **parts, **kind.loading_options())

    changes = _stated_schedule(header)
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, **changes)
    family = kind(pipeline, str(path))
    family.lacks_vae, family.is_marked_zero_snr = lacks_vae, "ztsnr" in header.shapes
    if changes:
        family.adjusting_code = scheduler_code(type(pipeline.scheduler).__name__, changes)
    return family


def load_transformer(path: Path, configs: Path) -> nn.Module:
    """Return a flow transformer that is alone in its file. `configs` is the folder of its pipeline."""
    _refuse_a_lora(read_header(path), path)
    tensors = load_file(path)
    # Some files have it under a prefix, and may then hold the other components too.
    tensors = {name.removeprefix(_UNET): tensor for name, tensor in _part(tensors, _UNET).items()} or tensors
    if any(tensor.ndim == 2 and tensor.element_size() == 1 for tensor in tensors.values()):
        raise TrainerError(f"{path} is quantized already, as to fp8. Give its bf16 file, and add --quantize-base.")
    with _explaining_a_misfit(path, configs):
        kind = getattr(import_extra("diffusers", "pretrained"), _class_name(configs, "transformer"))
        transformer = _load_model(kind, tensors, configs, "transformer", least_dimensions=2)
    _refuse_missing_weights({"transformer": transformer}, path)
    return transformer


@contextmanager
def _explaining_a_misfit(path: Path, configs: Path) -> Iterator[None]:
    misfit = import_extra("diffusers.loaders.single_file_utils", "pretrained").SingleFileComponentError
    try:
        yield
    except NotImplementedError as error:  # diffusers then tries to move a tensor that it has left empty
        raise TrainerError(f"{path} lacks some of the tensors that the configs of {configs} call for.") from error
    except (OSError, ValueError, KeyError, IndexError, misfit) as error:
        raise TrainerError(
            f"Cannot load {path} with the configs of {configs}: {first_line(error)} "
            "--base-config names the diffusers pipeline whose configs and tokenizers are used."
        ) from error


def _with_usual_name(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Return a text encoder's tensor as diffusers expects it. Other tools also read these two forms."""
    if name == "conditioner.embedders.1.model.text_projection.weight":
        return name.removesuffix(".weight"), tensor.T
    return re.sub(r"^(cond_stage_model\.transformer\.)(?!text_model\.)", r"\1text_model.", name), tensor


def _part(tensors: dict[str, Tensor], *prefixes: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def _class_name(configs: Path, component: str) -> str:
    return json.loads((configs / PIPELINE_INDEX).read_bytes())[component][1]


def _load_model(kind: Any, tensors: dict[str, Tensor], configs: Path, name: str, least_dimensions: int = 1) -> Any:
    dtype = torch.float32 if name == "vae" else stored_dtype(tensors, least_dimensions)
    return kind.from_single_file(tensors, config=str(configs), subfolder=name, dtype=dtype)


def _load_clip(tensors: dict[str, Tensor], configs: Path, name: str) -> Any:
    kind = getattr(import_extra("transformers", "pretrained"), _class_name(configs, name))
    create = import_extra("diffusers.loaders.single_file_utils", "pretrained").create_diffusers_clip_model_from_ldm
    return create(kind, tensors, subfolder=name, config=str(configs), torch_dtype=stored_dtype(tensors))


def _refuse_missing_weights(parts: dict[str, Any], path: Path) -> None:
    """Raise if diffusers has left a tensor empty, as it does in silence for one that the file lacks."""
    for component, module in parts.items():
        if missing := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
            raise TrainerError(f"{path} lacks {len(missing):,} tensor(s) of the {component}, such as {missing[0]}.")


def _stated_schedule(header: Header) -> dict[str, Any]:
    """Return what the file says of its noise schedule, by the marks that ComfyUI reads and by its metadata."""
    stated: dict[str, Any] = {}
    if "v_pred" in header.shapes or header.metadata.get("modelspec.prediction_type") == "v":
        stated["prediction_type"] = "v_prediction"
    if "ztsnr" in header.shapes:
        stated["rescale_betas_zero_snr"] = True
    return stated
