"""Files that stock diffusers and peft load. Each writer returns the code that does so, for the model card."""

from pathlib import Path

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.locations import is_hub_model, public_name, split_revision
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.convert import to_pipeline
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER, Family, PipelineBackbone
from ddpm_trainer.pretrained.families.flow import FlowTransformer
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.text_to_image import TextToImage
from ddpm_trainer.pretrained.kohya import write_lora_file

KOHYA_NAME = "lora.safetensors"

_LOAD = "from diffusers import {0}\n\npipeline = {0}.{1}({2})\n"
_OFFLOAD = "if torch.cuda.is_available():\n    pipeline.enable_model_cpu_offload()\n"
_FLOW_STEPS = 50
_MOST_DDPM_STEPS = 100


def write_pipeline(model: DiffusionModel, folder: Path) -> str:
    """Write a whole pipeline, from a model without adapters."""
    arguments = f'"{EXPORT_FOLDER}"'
    if not isinstance(model.backbone, PipelineBackbone):
        to_pipeline(model).save_pretrained(folder)
    else:
        family = model.backbone.family
        family.write_pipeline(folder, model.spec.image.image_size)
        if family.variant and isinstance(family, FlowTransformer):  # whose other files are copied under their names
            arguments += f", variant={family.variant!r}"
        arguments += _dtype_argument(family, model.spec)
    return _with_sampling(_LOAD.format("DiffusionPipeline", "from_pretrained", arguments), model)


def write_adapter(model: DiffusionModel, folder: Path) -> str:
    """Write the LoRA adapters alone."""
    family = _family_under_adapter(model, "lora")
    attaching_code = family.write_adapter(folder)
    return _with_sampling(_base_loading_code(family, model.spec) + attaching_code, model)


def write_kohya(model: DiffusionModel, folder: Path) -> str:
    """Write the LoRA adapters as one file for ComfyUI and A1111."""
    family = _family_under_adapter(model, "kohya")
    if not isinstance(family, StableDiffusion):
        raise TrainerError(
            "--format kohya is for LoRA on Stable Diffusion. For this model, use --format lora, "
            "which is also the file for ComfyUI."
        )
    write_lora_file(family, model.spec, base_name(model.spec) or "", folder / KOHYA_NAME)
    attaching_code = f'pipeline.load_lora_weights("{EXPORT_FOLDER}", weight_name="{KOHYA_NAME}")\n'
    return _with_sampling(_base_loading_code(family, model.spec) + attaching_code, model)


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
    if isinstance(family, FlowTransformer) and Path(location).is_file():
        return _transformer_loading_code(family, spec)
    if is_hub_model(location):
        options["revision"] = split_revision(location)[1]
    if (config := spec.base.base_config) and Path(location).is_file():
        options["config"] = split_revision(config)[0] if is_hub_model(config) else Path(config).name
    arguments = [repr(base_name(spec)), *(f"{key}={value!r}" for key, value in options.items() if value)]
    method = "from_single_file" if Path(location).is_file() else "from_pretrained"
    code = _LOAD.format(type(family.pipeline).__name__, method, ", ".join(arguments) + _dtype_argument(family, spec))
    if not is_hub_model(location):
        code = f"{code.rstrip()}  # the path of your copy of the base\n"
    return code + family.adjusting_code


def _transformer_loading_code(family: FlowTransformer, spec: ModelSpec) -> str:
    """Return the code that loads a transformer from a single file, and the rest from --base-config."""
    assert spec.base and spec.base.base_config
    rest = split_revision(public_name(spec.base.base_config))[0]
    pipeline, transformer = type(family.pipeline).__name__, type(family.denoiser).__name__
    dtype = _dtype_argument(family, spec)
    return (
        f"from diffusers import {pipeline}, {transformer}\nfrom safetensors.torch import load_file\n\n"
        f"file = load_file({base_name(spec)!r})  # the path of your copy of the base\n"
        "tensors = {name.removeprefix('model.diffusion_model.'): tensor for name, tensor in file.items()}\n"
        f"transformer = {transformer}.from_single_file(tensors, config={rest!r}, subfolder='transformer'{dtype})\n"
        f"pipeline = {pipeline}.from_pretrained({rest!r}, transformer=transformer{dtype})\n"
    )


def _dtype_argument(family: Family, spec: ModelSpec) -> str:
    """Return the argument for a flow transformer that was trained in half precision. diffusers would load it in fp32.

    That is up to 110 GB. It is never fp16, in which the text encoders overflow.
    """
    is_half = isinstance(family, FlowTransformer) and spec.base and spec.base.base_precision != "fp32"
    return ", dtype=torch.bfloat16" if is_half else ""


def _with_sampling(loading_code: str, model: DiffusionModel) -> str:
    """Return the code that goes on to draw a picture. A pipeline in half precision does so on any GPU."""
    if isinstance(model.backbone, PipelineBackbone) and _dtype_argument(model.backbone.family, model.spec):
        loading_code = f"import torch\n{loading_code}{_OFFLOAD}"
    return loading_code + _sampling_code(model)


def _sampling_code(model: DiffusionModel) -> str:
    spec = model.spec
    if text := spec.conditioning.text:
        assert isinstance(model.backbone, PipelineBackbone) and isinstance(model.backbone.family, TextToImage)
        height, width = spec.image.image_size
        arguments = {"prompt": next(iter(text.public_prompts), "a prompt"), "height": height, "width": width}
        arguments |= model.backbone.family.sampling_arguments(spec)
        return f"image = pipeline({', '.join(f'{key}={value!r}' for key, value in arguments.items())}).images[0]"
    steps = _FLOW_STEPS
    if spec.objective.objective == "ddpm":
        steps = min(spec.objective.timesteps, _MOST_DDPM_STEPS)
    return f"image = pipeline(num_inference_steps={steps}).images[0]"
