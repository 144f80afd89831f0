"""Sana (Xie et al., 2024, arXiv 2410.10629)."""

import inspect

import torch
from torch import Tensor

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.pretrained.families.flow import FlowTransformer

_ROUNDING = 1e-3  # of a time that has been through a logit


class Sana(FlowTransformer):
    """Linear attention on the latents of a 32-fold autoencoder, with Gemma 2 for the text."""

    class_names = ("SanaPipeline",)
    guidance = 4.5
    sample_steps = 20
    sampler = "dpmpp-2m"
    token_limit = 300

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
