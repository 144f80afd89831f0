"""Small pipelines made of the real diffusers and transformers classes, with random weights."""

import string

import diffusers
import torch
import transformers


def unconditional(folder, seed=0, width=16):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[width] * 2, layers_per_block=1, norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


def text_to_image(folder, width=16):
    """Stable Diffusion's layout, for 16x16 images and prompts of up to 22 letters."""
    torch.manual_seed(0)
    tokens = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    ]
    tokenizer = transformers.CLIPTokenizer(
        {token: index for index, token in enumerate(tokens)}, [], model_max_length=24
    )
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    text_encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(max_position_embeddings=24, **sizes, **ids))
    shared = {"block_out_channels": [width, width], "norm_num_groups": 4, "layers_per_block": 1}
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, sample_size=16, **shared
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=width,
        attention_head_dim=2,
        **shared,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = diffusers.PNDMScheduler(prediction_type="v_prediction", steps_offset=1, skip_prk_steps=True, **betas)
    pipeline = diffusers.StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)
    pipeline.save_pretrained(folder)
    return folder
