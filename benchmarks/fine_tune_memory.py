"""Count the memory of a LoRA step on the true architectures of Stable Diffusion, which are built without weights.

    python -m benchmarks.fine_tune_memory

Nothing is measured: see ddpm_trainer/pretrained/memory.py for what is counted.
"""

from typing import Any

import diffusers
import torch
import transformers

from benchmarks.common import new_parser
from ddpm_trainer.config.fine_tuning import BasePrecision
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.jobs.settings import resolve_model
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.families.stable_diffusion_xl import StableDiffusionXL
from ddpm_trainer.pretrained.lora import add_lora
from ddpm_trainer.pretrained.pipelines import build_fine_tune
from ddpm_trainer.pretrained.placement import set_precision

_UNETS: dict[str, dict[str, Any]] = {
    "sd-1.5": {"sample_size": 64, "cross_attention_dim": 768},
    "sdxl": {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}
_AUTOENCODER = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}


def true_family(name: str) -> StableDiffusion:
    """Return a pipeline of the true sizes, whose tensors have no data."""
    with torch.device("meta"):
        parts = {
            "unet": diffusers.UNet2DConditionModel(**_UNETS[name]),
            "vae": diffusers.AutoencoderKL(**_AUTOENCODER),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP_L)),
        }
        if name == "sdxl":
            config = transformers.CLIPTextConfig(projection_dim=1280, hidden_act="gelu", **_CLIP_G)
            parts["text_encoder_2"] = transformers.CLIPTextModelWithProjection(config)
    scheduler = diffusers.DDPMScheduler(steps_offset=1, clip_sample=False)
    if name == "sdxl":
        pipeline = diffusers.StableDiffusionXLPipeline(**parts, tokenizer=None, tokenizer_2=None, scheduler=scheduler)
        return StableDiffusionXL(pipeline, name)
    others = {"tokenizer": None, "feature_extractor": None, **StableDiffusion.loading_options()}
    return StableDiffusion(diffusers.StableDiffusionPipeline(**parts, **others, scheduler=scheduler), name)


def lora_model(family: StableDiffusion, precision: BasePrecision, **settings: Any) -> DiffusionModel:
    """Return the model that `train` would build from the family and these settings."""
    base = family.spec()
    spec = resolve_model(Layer(base.to_flat() | settings), base)
    assert spec.lora is not None
    model = build_fine_tune(family, spec)
    add_lora(model, spec.lora)
    set_precision(family, precision)
    for module in (family.pipeline.unet, family.text_module):
        module.to_empty(device="cpu")  # addresses that are never touched. On meta, attention would not be fused.
    return model.train()


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=_UNETS, default=list(_UNETS))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1])
    parser.add_argument("--checkpointing", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--train-text-encoder", action="store_true")
    parser.add_argument("--release-1", action="store_true", help="fp32, with the encoders on the device")
    flags = parser.parse_args(arguments)
    settings = {
        "lora_rank": flags.lora_rank,
        "train_text_encoder": flags.train_text_encoder,
        "cache_latents": not flags.release_1,
        "cache_text": not (flags.release_1 or flags.train_text_encoder),
    }
    print("| Model | U-Net's parameters | Batch | Checkpointing | Weights | Training state | Activations | Total, GB |")
    print("|---" * 8 + "|")
    for name in flags.models:
        for checkpointing in flags.checkpointing:
            family = true_family(name)
            parameters = family.pipeline.unet.num_parameters()
            precision: BasePrecision = "fp32" if flags.release_1 else "bf16"
            model = lora_model(family, precision, activation_checkpointing=checkpointing == "yes", **settings)
            for batch_size in flags.batch_sizes:
                memory = count_step(model, family, batch_size)
                gigabytes = " | ".join(f"{size / 1e9:.2f}" for size in (*memory, memory.total))
                where = f"{name} at {model.spec.image.side:.0f} px"
                print(f"| {where} | {parameters:,} | {batch_size} | {checkpointing} | {gigabytes} |", flush=True)


if __name__ == "__main__":
    main()
