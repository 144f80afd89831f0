"""Small pipelines made of the real diffusers and transformers classes, with random weights."""

import re
import shutil
import string
from pathlib import Path

import diffusers
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save_file

from ddpm_trainer.pretrained.kohya import ldm_path
from tests.helpers import noise_picture


def unconditional(folder, seed=0, width=16):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[width] * 2, layers_per_block=1, norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return folder


_TOKENS = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def tokenizer(tokens=_TOKENS, **options):
    return transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, [], model_max_length=24, **options)


def _clip_config(width, layers, tokens=_TOKENS, **options):
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
    }
    ids = {"vocab_size": len(tokens), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return transformers.CLIPTextConfig(max_position_embeddings=24, **sizes, **ids, **options)


def _sizes(width):
    return {"block_out_channels": [width, width], "norm_num_groups": 4, "layers_per_block": 1}


def autoencoder(width=16, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(sample_size=16, **blocks, **_sizes(width), **options)


def text_to_image(folder, width=16, prediction="v_prediction", text_layers=1, **unet_options):
    """Stable Diffusion's layout, for 16x16 images and prompts of up to 22 letters."""
    torch.manual_seed(0)
    text_encoder = transformers.CLIPTextModel(_clip_config(width, text_layers))
    vae = autoencoder(width)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        cross_attention_dim=width,
        attention_head_dim=2,
        **_sizes(width),
        **unet_options,
    )
    scheduler = diffusers.PNDMScheduler(prediction_type=prediction, skip_prk_steps=True, **_BETAS)
    pipeline = diffusers.StableDiffusionPipeline(
        vae, text_encoder, tokenizer(), unet, scheduler, None, None, None, False
    )
    pipeline.save_pretrained(folder)
    return folder


def sd_1(folder):
    return text_to_image(folder, prediction="epsilon")


def sd_2(folder):
    return text_to_image(folder, use_linear_projection=True)


def sdxl(folder, width=16):
    """SDXL's layout at the same size: encoders of unlike widths and padding, and a first stage without attention."""
    torch.manual_seed(0)
    tokens, second = [*_TOKENS, "!"], width + 8
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=width + second,
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + second,
        **_sizes(width),
    )
    diffusers.StableDiffusionXLPipeline(
        vae=autoencoder(width, scaling_factor=0.13025),
        text_encoder=transformers.CLIPTextModel(_clip_config(width, 2)),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip_config(second, 2, tokens, projection_dim=second)),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(tokens, pad_token="!"),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS),
    ).save_pretrained(folder)
    return folder


FAMILIES = {"sd_1": sd_1, "sd_2": sd_2, "sdxl": sdxl}


def single_file(folder, family, path, dtype=torch.float32, **extra):
    """Write a pipeline under the original code's names, as the files that people download have them."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    parts = {"model.diffusion_model.": _ldm_unet(pipeline.unet), "first_stage_model.": ldm_autoencoder(pipeline.vae)}
    if family == "sd_2":
        parts["cond_stage_model.model."] = _open_clip(pipeline.text_encoder)
    else:
        prefix = "cond_stage_model." if family == "sd_1" else "conditioner.embedders.0."
        parts[f"{prefix}transformer.text_model."] = pipeline.text_encoder.state_dict()
    if family == "sdxl":
        parts["conditioner.embedders.1.model."] = _open_clip(pipeline.text_encoder_2)
    tensors = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()} | extra
    save_file({name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}, path)
    return path


def put_in_the_hubs_cache(folder, name, commit, branch="main"):
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / branch).write_text(commit)


def _renamed(name, *rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _ldm_unet(unet):
    def path_of(path):
        if norm := re.fullmatch(r"(.*resnets.\d).norm(\d)", path):  # first in the list that ends in its convolution
            return ldm_path(f"{norm[1]}.conv{norm[2]}", unet)[:-1] + "0"
        return "out.0" if path == "conv_norm_out" else ldm_path(path, unet)

    named = ((*name.rsplit(".", 1), tensor) for name, tensor in unet.state_dict().items())
    return {f"{path_of(path)}.{leaf}": tensor for path, leaf, tensor in named}


def ldm_autoencoder(vae):
    rules = [
        (r"down_blocks.(\d).resnets", r"down.\1.block"),
        (r"down_blocks.(\d).downsamplers.0", r"down.\1.downsample"),
        (r"up_blocks.(\d).resnets", lambda match: f"up.{1 - int(match[1])}.block"),
        ("up_blocks.0.upsamplers.0", "up.1.upsample"),
        (r"mid_block.resnets.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
        ("conv_norm_out", "norm_out"),
    ]
    as_kernels = {name: each[..., None, None] if each.ndim == 2 else each for name, each in vae.state_dict().items()}
    return {_renamed(name, *rules): tensor for name, tensor in as_kernels.items()}


def _open_clip(encoder):
    state = {name.removeprefix("text_model."): tensor for name, tensor in encoder.state_dict().items()}
    for name in [name for name in state if "q_proj" in name]:
        state[name.replace("q_proj.", "in_proj_")] = torch.cat([state.pop(name.replace("q_", f"{x}_")) for x in "qkv"])
    if "text_projection.weight" in state:
        state["text_projection"] = state.pop("text_projection.weight").T
    rules = [
        ("embeddings.position_embedding.weight", "positional_embedding"),
        ("embeddings.token", "token"),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("self_attn", "attn"),
    ]
    return {_renamed(name, *rules): tensor for name, tensor in state.items()}


THREE_SHAPES = {"wide a": (12, 20), "wide b": (36, 60), "wide c": (24, 44), "square": (16, 16), "tall": (40, 24)}
"""The height and width of an image, by its caption."""


def write_three_shapes(folder):
    Path(folder).mkdir()
    for number, (caption, size) in enumerate(THREE_SHAPES.items()):
        noise_picture(number, size).save(f"{folder}/{number}.png")
        Path(f"{folder}/{number}.txt").write_text(caption)
    return folder
