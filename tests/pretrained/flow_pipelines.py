"""Small flow transformers made of the real diffusers and transformers classes, with random weights, for 16x16 images.

The schedulers have the settings of the true models.
"""

import string

import diffusers
import tokenizers
import torch
import transformers

from tests.pretrained.pipelines import autoencoder

_LANGUAGE_MODEL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}


def tokenizer():
    """One token for each character."""
    vocabulary = {token: number for number, token in enumerate(["<pad>", "<unk>", *string.printable])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("^ $A", special_tokens=[("^", vocabulary["^"])])
    template = "user: {{ messages[0].content }} reply:"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", chat_template=template)


def _qwen3(kind, layers):
    return kind(transformers.Qwen3Config(vocab_size=128, num_hidden_layers=layers, head_dim=8, **_LANGUAGE_MODEL))


def flux2_klein(folder, width=16, **options):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 2}
    vae = diffusers.AutoencoderKLFlux2(**blocks, **sizes)
    vae.bn.running_mean.normal_(std=0.1)
    vae.bn.running_var.uniform_(0.05, 0.2)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=width,
        num_attention_heads=2,
        joint_attention_dim=3 * 16,
        timestep_guidance_channels=16,
        axes_dims_rope=[width // 4] * 4,
        guidance_embeds=False,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    text_encoder = _qwen3(transformers.Qwen3ForCausalLM, 27)
    diffusers.Flux2KleinPipeline(scheduler, vae, text_encoder, tokenizer(), transformer, **options).save_pretrained(
        folder
    )
    return folder


def z_image(folder):
    torch.manual_seed(0)
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[8, 4, 4], **sizes)
    vae = autoencoder(8, scaling_factor=0.3611, shift_factor=0.1159)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    text_encoder = _qwen3(transformers.Qwen3Model, 2)
    diffusers.ZImagePipeline(scheduler, vae, text_encoder, tokenizer(), transformer).save_pretrained(folder)
    return folder


def qwen_image(folder):
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16, "axes_dims_rope": (8, 4, 4)}
    transformer = diffusers.QwenImageTransformer2DModel(in_channels=8, out_channels=2, num_layers=2, **sizes)
    statistics = {"latents_mean": [0.2, -0.1], "latents_std": [0.5, 1.5]}
    vae = diffusers.AutoencoderKLQwenImage(4, 2, [1, 2], 1, temperal_downsample=[False], **statistics)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": 128, "num_hidden_layers": 1, "rope_parameters": rope, **_LANGUAGE_MODEL},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16},
    )
    shifts = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts)
    text_encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    diffusers.QwenImagePipeline(scheduler, vae, text_encoder, tokenizer(), transformer).save_pretrained(folder)
    return folder


def sana(folder, **options):
    torch.manual_seed(0)
    attention = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 16}
    attention |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
    transformer = diffusers.SanaTransformer2DModel(4, 4, num_layers=1, sample_size=8, **attention, **options)
    halves = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    sizes = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    vae = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41407, **sizes)
    config = transformers.Gemma2Config(vocab_size=128, num_hidden_layers=1, head_dim=8, **_LANGUAGE_MODEL)
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
    scheduler = diffusers.DPMSolverMultistepScheduler(**flow)
    diffusers.SanaPipeline(tokenizer(), transformers.Gemma2Model(config), vae, transformer, scheduler).save_pretrained(
        folder
    )
    return folder


FAMILIES = {"flux2_klein": flux2_klein, "z_image": z_image, "qwen_image": qwen_image, "sana": sana}
