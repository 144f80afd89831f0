"""Qwen-Image, by Alibaba's Qwen team."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.pretrained.families.flow import TIMESTEPS, FlowTransformer


class QwenImage(FlowTransformer):
    """Its autoencoder is one for video, and an image is one frame. Each 2x2 square of latents is one token."""

    class_names = ("QwenImagePipeline",)
    guidance = 4.0

    @property
    def stride(self) -> int:
        return 2 * self.pipeline.vae_scale_factor

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        config = self.pipeline.vae.config
        return like.new_tensor(config.latents_mean)[:, None, None], like.new_tensor(config.latents_std)[:, None, None]

    def encode_images(self, images: Tensor) -> Tensor:
        mean, std = self._statistics(images)
        latents = self.pipeline.vae.encode(images[:, :, None]).latent_dist.mean[:, :, 0]
        return F.pixel_unshuffle((latents - mean) / std, 2)

    def decode_latents(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics(latents)
        return self.pipeline.vae.decode((F.pixel_shuffle(latents, 2) * std + mean)[:, :, None]).sample[:, :, 0]

    def encode_text(self, text: str, device: torch.device) -> Tensor:
        return self.pipeline.encode_prompt(text, device, max_sequence_length=self.token_limit)[0][0]

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        assert condition.text_mask is not None
        count, _, height, width = inputs.shape
        velocity = self.denoiser(
            hidden_states=rearrange(inputs, "n c h w -> n (h w) c"),
            encoder_hidden_states=condition.text_embeddings,
            encoder_hidden_states_mask=condition.text_mask.bool(),
            timestep=time / TIMESTEPS,
            img_shapes=[[(1, height, width)]] * count,
        ).sample
        return rearrange(velocity, "n (h w) c -> n c h w", h=height)

    def unused_modules(self) -> list[nn.Module]:
        last = self.denoiser.transformer_blocks[-1]  # whose text nothing reads
        return [last.attn.to_add_out, last.txt_mlp]

    def limit_guided(self, guided: Tensor, strong: Tensor, noisy: Tensor) -> Tensor:
        """Give each token's guided velocity the length of its unguided one. A velocity is (noisy - clean) / sigma."""
        return noisy - F.normalize(noisy - guided, dim=1) * (noisy - strong).norm(dim=1, keepdim=True)

    def sampling_arguments(self, spec: ModelSpec) -> dict[str, object]:
        return {"negative_prompt": ""}  # without one, the pipeline does not guide
