"""Stable Diffusion as one .safetensors file under the original code's names, as ComfyUI and A1111 keep it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.pretrained.families.base import Family
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL

_FIRST_CONVOLUTION = "model.diffusion_model.input_blocks.0.0.weight"
_LATENT_CHANNELS = 4
_SD_2_TEXT = "cond_stage_model.model."

# A layout is told by a part of some tensor's name. The first that matches counts.
_FAMILIES: dict[str, type[Family]] = {
    "conditioner.embedders.1.model.": StableDiffusionXL,
    "cond_stage_model.transformer.": StableDiffusion,
    _SD_2_TEXT: StableDiffusion,
}
_OTHER_LAYOUTS = {
    "double_blocks.": "a Flux model",
    "joint_blocks.": "a Stable Diffusion 3 model",
    "conditioner.embedders.0.model.": "SDXL's refiner",
    "input_hint_block.": "a ControlNet",
    "input_blocks.": "a U-Net without its text encoder",
    "decoder.conv_in.": "an autoencoder alone",
}
_CHANGE_SCHEDULE = "pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, {})\n"
_HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}


class Header(NamedTuple):
    """What a .safetensors file says of itself."""

    shapes: dict[str, list[int]]
    dtypes: set[str]
    """Those of its matrices and kernels."""
    metadata: dict[str, str]

    def mentions(self, part: str) -> bool:
        """Return whether some tensor's name has this in it."""
        return any(part in name for name in self.shapes)


def read_header(path: Path) -> Header:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            shapes = {name: each.get_shape() for name, each in slices.items()}
            dtypes = {each.get_dtype() for name, each in slices.items() if name.endswith(".weight")}
            return Header(shapes, dtypes, file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error


def load_single_file(path: Path, config: str | None) -> Family:
    """Return the pipeline in a file. `config` is the folder of one with the same layout; its weights are not read."""
    header = read_header(path)
    kind = _family_of(header, path)
    if config is None and header.mentions(_SD_2_TEXT):
        raise TrainerError(
            f"{path} is Stable Diffusion 2, whose files do not say if they are for 512 px and predict the noise, or "
            "for 768 px and predict v. Give --base-config a diffusers pipeline of the right kind, by name or path."
        )
    # Half precision is kept as it is, which halves the memory that loading takes.
    dtype = _HALF_DTYPES.get(min(header.dtypes), torch.float32) if len(header.dtypes) == 1 else torch.float32
    diffusers = import_extra("diffusers", "pretrained")
    try:
        pipeline = getattr(diffusers, kind.class_names[0]).from_single_file(
            str(path), config=config, dtype=dtype, **kind.loading_options()
        )
    except (OSError, ValueError, KeyError, diffusers.loaders.single_file_utils.SingleFileComponentError) as error:
        raise TrainerError(
            f"Cannot load {path} with the configs of {config or 'its family on the Hub'}: {first_line(error)} "
            "--base-config names the diffusers pipeline whose configs and tokenizers are used."
        ) from error
    _refuse_missing_weights(pipeline, path)
    changes = _stated_schedule(header)
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, **changes)
    family = kind(pipeline, str(path))
    if changes:
        arguments = ", ".join(f"{key}={value!r}" for key, value in changes.items())
        family.adjusting_code = _CHANGE_SCHEDULE.format(arguments)
    return family


def _family_of(header: Header, path: Path) -> type[Family]:
    if header.mentions("lora_") or header.mentions(".lora."):
        raise TrainerError(f"{path} is a LoRA, not a whole model. To go on training it: --from BASE --from-lora FILE.")
    kind = next((kind for part, kind in _FAMILIES.items() if header.mentions(part)), None)
    first = header.shapes.get(_FIRST_CONVOLUTION)
    if kind and first and first[1] == _LATENT_CHANNELS:
        return kind
    if kind and first:
        what = f"a U-Net with {first[1]} input channels, as for inpainting"
    else:
        what = next((name for part, name in _OTHER_LAYOUTS.items() if header.mentions(part)), "of no known layout")
    raise TrainerError(f"{path} is {what}. Supported are whole Stable Diffusion 1, 2 and XL models, and our exports.")


def _refuse_missing_weights(pipeline: Any, path: Path) -> None:
    """Raise if diffusers has left a tensor empty, as it does in silence for one that the file lacks."""
    for component, module in pipeline.components.items():
        parameters = module.named_parameters() if isinstance(module, torch.nn.Module) else ()
        if missing := [name for name, parameter in parameters if parameter.is_meta]:
            raise TrainerError(f"{path} lacks {len(missing):,} tensor(s) of the {component}, such as {missing[0]}.")


def _stated_schedule(header: Header) -> dict[str, Any]:
    """Return what the file says of its noise schedule, by the marks that ComfyUI reads and by its metadata."""
    stated: dict[str, Any] = {}
    if "v_pred" in header.shapes or header.metadata.get("modelspec.prediction_type") == "v":
        stated["prediction_type"] = "v_prediction"
    if "ztsnr" in header.shapes:
        stated["rescale_betas_zero_snr"] = True
    return stated
