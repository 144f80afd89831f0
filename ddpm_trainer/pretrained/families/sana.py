"""Sana (Xie et al., 2024, arXiv 2410.10629)."""

import inspect
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.pretrained.families.flow import FlowTransformer

_ROUNDING = 1e-3  # of a time that has been through a logit
_LEAST_WEIGHT = 1e-15  # diffusers' guard against 0 / 0


class Sana(FlowTransformer):
    """Linear attention on the latents of a 32-fold autoencoder, with Gemma 2 for the text."""

    class_names = ("SanaPipeline",)
    guidance = 4.5
    sample_steps = 20
    sampler = "dpmpp-2m"
    token_limit = 300

    def __init__(self, pipeline: Any, source: str, folder: Path) -> None:
        super().__init__(pipeline, source, folder)
        for block in self.denoiser.transformer_blocks:
            block.attn1.set_processor(_linear_attention)

    @property
    def size_multiple(self) -> int:
        return self.stride * self.denoiser.config.patch_size

    @property
    def native_size(self) -> tuple[int, int]:
        side = self.stride * self.denoiser.config.sample_size
        return side, side

    def encode_images(self, images: Tensor) -> Tensor:
        return self.pipeline.vae.encode(images).latent * self.pipeline.vae.config.scaling_factor

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.pipeline.vae.decode(latents / self.pipeline.vae.config.scaling_factor).sample

    def encode_text(self, text: str, device: torch.device) -> Tensor:
        """Return the text as read after the instruction that the pipeline puts before a prompt. No text gets none."""
        instruction = inspect.signature(self.pipeline.__call__).parameters["complex_human_instruction"].default
        embeddings, mask, *_ = self.pipeline.encode_prompt(
            text,
            do_classifier_free_guidance=False,
            device=device,
            max_sequence_length=self.token_limit,
            complex_human_instruction=instruction if text else None,
        )
        return embeddings[mask.bool()]

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        if self.pipeline.scheduler.config.get("use_flow_sigmas"):  # that scheduler has whole timesteps
            time = (time + _ROUNDING).floor()
        prediction = self.denoiser(
            inputs,
            encoder_hidden_states=condition.text_embeddings,
            encoder_attention_mask=condition.text_mask,
            timestep=time * self.denoiser.config.timestep_scale,
        ).sample
        return prediction[:, : inputs.shape[1]]  # any further channels are a learnt variance

    def sampling_arguments(self, spec: ModelSpec) -> dict[str, object]:
        return {"use_resolution_binning": False}


def _linear_attention(layer: Any, tokens: Tensor, **_: object) -> Tensor:
    """Return ReLU attention, with its sums over all the tokens in fp32.

    diffusers means to do the same, but autocast takes its products back to half precision, where fp16 overflows.
    """
    query, key, value = layer.to_q(tokens), layer.to_k(tokens), layer.to_v(tokens)
    if layer.norm_q is not None:  # Sana 1.5
        query, key = layer.norm_q(query), layer.norm_k(key)
    query, key, value = (
        rearrange(each.float(), "n t (h d) -> n h t d", h=layer.heads) for each in (query.relu(), key.relu(), value)
    )
    with torch.autocast(tokens.device.type, enabled=False):
        attended = query @ (key.mT @ value) / (query @ key.sum(2)[..., None] + _LEAST_WEIGHT)
    return layer.to_out[0](rearrange(attended, "n h t d -> n t (h d)").to(tokens.dtype))
