"""Z-Image, by Alibaba's Tongyi lab."""

import torch
from torch import Tensor

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.pretrained.families.flow import TIMESTEPS, FlowTransformer


class ZImage(FlowTransformer):
    """It takes lists of unpadded tensors, and its time runs from noise to image, so its velocity is ours negated."""

    class_names = ("ZImagePipeline",)
    guidance = 6.0  # the pipeline's 5, since its scale counts from 0

    @property
    def size_multiple(self) -> int:
        return 2 * self.stride

    def encode_images(self, images: Tensor) -> Tensor:
        vae = self.pipeline.vae
        return (vae.encode(images).latent_dist.mean - vae.config.shift_factor) * vae.config.scaling_factor

    def decode_latents(self, latents: Tensor) -> Tensor:
        vae = self.pipeline.vae
        return vae.decode(latents / vae.config.scaling_factor + vae.config.shift_factor).sample

    def encode_text(self, text: str, device: torch.device) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.token_limit}
        return self.pipeline.encode_prompt(text, device, **options)[0][0]

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        assert condition.text_embeddings is not None and condition.text_mask is not None
        lengths = condition.text_mask.sum(1).long().tolist()
        texts = [text[:length] for text, length in zip(condition.text_embeddings, lengths, strict=True)]
        frames = list(inputs[:, :, None])
        return -torch.stack(self.denoiser(frames, 1 - time / TIMESTEPS, texts, return_dict=False)[0])[:, :, 0]

    def sampling_arguments(self, spec: ModelSpec) -> dict[str, object]:
        return {"guidance_scale": max(0.0, spec.sampling.guidance - 1)}
