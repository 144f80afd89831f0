"""FLUX.2 klein, by Black Forest Labs."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import import_extra
from ddpm_trainer.pretrained.families.flow import TIMESTEPS, FlowTransformer

_DISTILLED_STEPS = 4


class Flux2Klein(FlowTransformer):
    """Each 2x2 square of latents is one token, with a position on four axes. The text is three layers of Qwen3."""

    class_names = ("Flux2KleinPipeline",)
    guidance = 4.0

    def __init__(self, pipeline: Any, source: str, folder: Path) -> None:
        super().__init__(pipeline, source, folder)
        if pipeline.config.is_distilled:
            self.guidance, self.sample_steps = 1.0, _DISTILLED_STEPS

    def advice(self) -> str | None:
        if not self.pipeline.config.is_distilled:
            return None
        return "This model is distilled, which training undoes. Train on klein-base, whose LoRAs fit this one too."

    @property
    def stride(self) -> int:
        return 2 * self.pipeline.vae_scale_factor

    def _statistics(self) -> tuple[Tensor, Tensor]:
        vae = self.pipeline.vae
        std = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
        return vae.bn.running_mean[:, None, None], std[:, None, None]

    def encode_images(self, images: Tensor) -> Tensor:
        mean, std = self._statistics()
        return (F.pixel_unshuffle(self.pipeline.vae.encode(images).latent_dist.mean, 2) - mean) / std

    def decode_latents(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics()
        return self.pipeline.vae.decode(F.pixel_shuffle(latents * std + mean, 2)).sample

    def encode_text(self, text: str, device: torch.device) -> Tensor:
        """Return all the tokens up to the limit. This denoiser has no mask, and its padding depends on the text."""
        return self.pipeline.encode_prompt(text, device, max_sequence_length=self.token_limit)[0][0]

    def log_shift(self, tokens: int, steps: int) -> float:
        module = import_extra("diffusers.pipelines.flux2.pipeline_flux2_klein", "pretrained")
        return module.compute_empirical_mu(tokens, steps)

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        assert condition.text_embeddings is not None
        height, width = inputs.shape[2:]

        def positions(*lengths: int) -> Tensor:  # [tokens, 4]: the picture, the row, the column and the word
            return torch.cartesian_prod(*(torch.arange(length, device=inputs.device) for length in lengths))

        velocity = self.denoiser(
            hidden_states=rearrange(inputs, "n c h w -> n (h w) c"),
            encoder_hidden_states=condition.text_embeddings,
            timestep=time / TIMESTEPS,
            img_ids=positions(1, height, width, 1),
            txt_ids=positions(1, 1, 1, condition.text_embeddings.shape[1]),
        ).sample
        return rearrange(velocity, "n (h w) c -> n c h w", h=height)
