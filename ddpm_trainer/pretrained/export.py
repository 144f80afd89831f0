"""Files that stock diffusers and peft load. Each writer returns the code that does so, for the model card."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.convert import to_pipeline
from ddpm_trainer.pretrained.lora import merge_lora
from ddpm_trainer.pretrained.pipelines import PipelineModel

_LOAD = 'from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained("{}")\n'


def write_pipeline(model: DiffusionModel, folder: Path) -> str:
    merge_lora(model)
    if isinstance(model, PipelineModel):
        pipeline, (height, width) = model.pipeline, model.noise_shape[1:]
        pipeline.unet.register_to_config(sample_size=height if height == width else (height, width))
    else:
        pipeline = to_pipeline(model)
    pipeline.save_pretrained(folder)
    return _LOAD.format("path/to/this/folder") + _call(model)


def write_adapter(model: DiffusionModel, folder: Path) -> str:
    if not isinstance(model, PipelineModel) or "lora_rank" not in model.settings:
        raise TrainerError("--format lora is for LoRA runs --from a diffusers pipeline. Try diffusers or safetensors.")
    if model.settings["base"].endswith((".pt", ".safetensors")):
        raise TrainerError("This adapter sits on another fine-tune, so no stock base fits it. Use --format diffusers.")
    peft = import_extra("peft", "pretrained")
    parts: dict[str, Any] = dict(model.named_parts())
    if not model.takes_prompts:
        parts["unet"].peft_config["default"].save_pretrained(folder)
        weights = {
            f"base_model.model.{key}": each for key, each in peft.get_peft_model_state_dict(parts["unet"]).items()
        }
        (folder / "adapter_model.safetensors").write_bytes(save(weights, {"format": "pt"}))
        attach = 'import peft\n\npeft.PeftModel.from_pretrained(pipeline.unet, "path/to/this/folder")  # in place\n'
        return _LOAD.format("the/base") + attach + _call(model)
    arguments = {}
    for name, part in parts.items():
        prefix = {"unet": "unet", "text": "text_encoder"}[name]
        arguments[f"{prefix}_lora_layers"] = peft.get_peft_model_state_dict(part)
        # Without this, alpha is taken to equal the rank, and the adapter loads at the wrong strength.
        arguments[f"{prefix}_lora_adapter_metadata"] = part.peft_config["default"].to_dict()
    model.pipeline.save_lora_weights(folder, **arguments)
    return _LOAD.format("the/base") + 'pipeline.load_lora_weights("path/to/this/folder")\n' + _call(model)


def _call(model: DiffusionModel) -> str:
    if model.takes_prompts:
        return f"image = pipeline({model.settings.get('preview_prompts', ['a prompt'])[0]!r}).images[0]"
    return f"image = pipeline(num_inference_steps={model.settings.get('timesteps', 50)}).images[0]"
