"""Files that stock diffusers and peft load. Each writer returns the code that does so, for the model card."""

from pathlib import Path

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import DdpmSpec, PretrainedDdpmSpec
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.convert import to_pipeline
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER, PipelineBackbone

_LOAD = 'from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained("{}")\n'
_FLOW_STEPS = 50


def write_pipeline(model: DiffusionModel, folder: Path) -> str:
    """Write a whole pipeline, from a model without adapters."""
    if isinstance(model.backbone, PipelineBackbone):
        pipeline = model.backbone.family.pipeline
        _, height, width = model.noise_shape
        pipeline.unet.register_to_config(sample_size=height if height == width else (height, width))
    else:
        pipeline = to_pipeline(model)
    pipeline.save_pretrained(folder)
    return _LOAD.format(EXPORT_FOLDER) + _sampling_code(model.spec)


def write_adapter(model: DiffusionModel, folder: Path) -> str:
    """Write the LoRA adapters alone."""
    spec = model.spec
    if not isinstance(model.backbone, PipelineBackbone) or spec.lora is None or spec.base is None:
        raise TrainerError("--format lora is for LoRA runs --from a diffusers pipeline. Try diffusers or safetensors.")
    if spec.base.location.endswith((".pt", ".safetensors")):
        raise TrainerError("This adapter sits on another fine-tune, so no stock base fits it. Use --format diffusers.")
    attaching_code = model.backbone.family.write_adapter(model.groups(), folder)
    return _LOAD.format("the/base") + attaching_code + _sampling_code(spec)


def _sampling_code(spec: ModelSpec) -> str:
    if text := spec.conditioning.text:
        prompt = next(iter(text.preview_prompts), "a prompt")
        return f"image = pipeline({prompt!r}).images[0]"
    steps = spec.objective.timesteps if isinstance(spec.objective, DdpmSpec | PretrainedDdpmSpec) else _FLOW_STEPS
    return f"image = pipeline(num_inference_steps={steps}).images[0]"
