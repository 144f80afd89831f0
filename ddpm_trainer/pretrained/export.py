"""Files that stock diffusers and peft load. Each writer returns the code that does so, for the model card."""

from pathlib import Path

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.locations import is_hub_model, public_name, split_revision
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.convert import to_pipeline
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER, Family, PipelineBackbone
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.kohya import write_lora_file
from ddpm_trainer.pretrained.pipelines import set_precision

KOHYA_NAME = "lora.safetensors"

_LOAD = "from diffusers import {0}\n\npipeline = {0}.{1}({2})\n"
_FLOW_STEPS = 50
_MOST_DDPM_STEPS = 100


def write_pipeline(model: DiffusionModel, folder: Path) -> str:
    """Write a whole pipeline, from a model without adapters."""
    if isinstance(model.backbone, PipelineBackbone):
        pipeline = model.backbone.family.pipeline
        set_precision(model.backbone.family, "fp32")
        _, height, width = model.noise_shape
        pipeline.unet.register_to_config(sample_size=height if height == width else (height, width))
    else:
        pipeline = to_pipeline(model)
    pipeline.save_pretrained(folder)
    return _LOAD.format("DiffusionPipeline", "from_pretrained", f'"{EXPORT_FOLDER}"') + _sampling_code(model.spec)


def write_adapter(model: DiffusionModel, folder: Path) -> str:
    """Write the LoRA adapters alone."""
    family = _family_under_adapter(model, "lora")
    attaching_code = family.write_adapter(model.groups(), folder)
    return _base_loading_code(family, model.spec) + attaching_code + _sampling_code(model.spec)


def write_kohya(model: DiffusionModel, folder: Path) -> str:
    """Write the LoRA adapters as one file for ComfyUI and A1111."""
    family = _family_under_adapter(model, "kohya")
    if not isinstance(family, StableDiffusion):
        raise TrainerError("--format kohya is for LoRA on Stable Diffusion. For this model, use --format lora.")
    write_lora_file(family, model.spec, base_name(model.spec) or "", folder / KOHYA_NAME)
    attaching_code = f'pipeline.load_lora_weights("{EXPORT_FOLDER}", weight_name="{KOHYA_NAME}")\n'
    return _base_loading_code(family, model.spec) + attaching_code + _sampling_code(model.spec)


def base_name(spec: ModelSpec) -> str | None:
    """Return what a card calls a model's base: its name on the Hub, or else that of its file or folder."""
    if spec.base is None:
        return None
    location = spec.base.base
    return split_revision(location)[0] if is_hub_model(location) else public_name(location)


def _family_under_adapter(model: DiffusionModel, kind: str) -> Family:
    """Return the stock pipeline that a model's adapters belong to."""
    spec = model.spec
    if not isinstance(model.backbone, PipelineBackbone) or spec.lora is None or spec.base is None:
        raise TrainerError(
            f"--format {kind} is for LoRA runs --from a diffusers pipeline. Try diffusers or safetensors."
        )
    if model.backbone.family.source != spec.base.base:
        raise TrainerError("This adapter sits on another fine-tune, so no stock base fits it. Use --format diffusers.")
    return model.backbone.family


def _base_loading_code(family: Family, spec: ModelSpec) -> str:
    """Return the code that loads the base as it was loaded to train. A base on this machine goes by its name alone."""
    assert spec.base is not None
    location, options = spec.base.base, dict[str, str | None](variant=family.variant)
    if is_hub_model(location):
        options["revision"] = split_revision(location)[1]
    if (config := spec.base.base_config) and Path(location).is_file():
        options["config"] = split_revision(config)[0] if is_hub_model(config) else Path(config).name
    arguments = [repr(base_name(spec)), *(f"{key}={value!r}" for key, value in options.items() if value)]
    method = "from_single_file" if Path(location).is_file() else "from_pretrained"
    code = _LOAD.format(type(family.pipeline).__name__, method, ", ".join(arguments))
    if not is_hub_model(location):
        code = f"{code.rstrip()}  # the path of your copy of the base\n"
    return code + family.adjusting_code


def _sampling_code(spec: ModelSpec) -> str:
    if text := spec.conditioning.text:
        prompt = next(iter(text.public_prompts), "a prompt")
        height, width = spec.image.image_size
        return f"image = pipeline({prompt!r}, height={height}, width={width}).images[0]"
    steps = _FLOW_STEPS
    if spec.objective.objective == "ddpm":
        steps = min(spec.objective.timesteps, _MOST_DDPM_STEPS)
    return f"image = pipeline(num_inference_steps={steps}).images[0]"
