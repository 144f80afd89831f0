"""Text-to-image pipelines in the layout of Stable Diffusion XL (Podell et al., 2023, arXiv 2307.01952)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion


class StableDiffusionXL(StableDiffusion):
    """A U-Net that attends to two CLIP text encoders, and is also told a pooled text and how the image was cropped."""

    class_names = ("StableDiffusionXLPipeline",)
    added_conditions = "text_time"
    guidance = 5.0
    usual_configs = "stabilityai/stable-diffusion-xl-base-1.0"
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    kohya_has_ldm_names = True

    def __init__(self, pipeline: Any, source: str) -> None:
        if pipeline.text_encoder is None:
            raise TrainerError(f"{source} has one text encoder, as SDXL's refiner has. That layout is not supported.")
        super().__init__(pipeline, source)
        self.text_module = nn.ModuleDict(self.text_encoders)

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        return {"add_watermarker": False}

    def check_clip_skip(self, clip_skip: int) -> None:
        if clip_skip != 1:
            raise TrainerError("SDXL always reads its text encoders' last layer but one, so leave --clip-skip out.")

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        return {"text_encoder": self.pipeline.text_encoder, "text_encoder_2": self.pipeline.text_encoder_2}

    @property
    def tokenizers(self) -> list[Any]:
        return [self.pipeline.tokenizer, self.pipeline.tokenizer_2]

    @property
    def empty_prompt_is_zeros(self) -> bool:
        return self.pipeline.config.force_zeros_for_empty_prompt

    def embed_tokens(self, tokens: Sequence[Tensor]) -> Condition:
        """Return both encoders' last layers but one, side by side, and the second's pooled output."""
        first = self.pipeline.text_encoder(tokens[0], output_hidden_states=True)
        second = self.pipeline.text_encoder_2(tokens[1], output_hidden_states=True)
        embeddings = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
        return Condition(text_embeddings=embeddings, pooled_text=second.text_embeds)

    def unused_modules(self) -> list[nn.Module]:
        first = self.pipeline.text_encoder
        return [first.encoder.layers[-1], first.final_layer_norm]

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        framing = condition.framing
        if framing is None:  # a sample is asked to be a whole photograph of its own size
            height, width = (self.stride * side for side in inputs.shape[2:])
            framing = torch.tensor([height, width, 0, 0, height, width], device=inputs.device).expand(len(inputs), -1)
        added = {"text_embeds": condition.pooled_text, "time_ids": framing.float()}
        return self.denoiser(inputs, time.long(), condition.text_embeddings, added_cond_kwargs=added).sample
