"""Text-to-image pipelines in the layout of Stable Diffusion 1 and 2, and their CLIP text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save
from torch import Tensor, nn

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.codecs import Autoencoder
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.pretrained.families.base import at_precision_of
from ddpm_trainer.pretrained.families.ddpm import DdpmFamily
from ddpm_trainer.pretrained.families.text_to_image import (
    Captions,
    TextToImage,
    for_rows,
    stored_path,
    visiting,
    with_first_where,
)
from ddpm_trainer.pretrained.text_cache import Embed


class StableDiffusion(DdpmFamily, TextToImage):
    """A U-Net in an autoencoder's latents, which attends to a late layer of one CLIP text encoder."""

    class_names: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    keeps_text_encoders = True
    guidance: ClassVar = 7.5
    """The pipeline's own default."""
    usual_configs: ClassVar = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    """The pipeline on the Hub whose configs and tokenizers go with a single file."""
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te"}
    """What kohya's format calls each component."""
    kohya_has_ldm_names: ClassVar = False
    """Whether that format names the U-Net's layers as the original code does, and not as diffusers does."""

    replacement_vae: AutoencoderOptions | None = None
    """What stands in the place of its own autoencoder, if anything."""
    lacks_vae = False
    """Whether its file has no autoencoder, so that zeros hold the place of one."""
    clip_skip = 1

    def __init__(self, pipeline: Any, source: str) -> None:
        super().__init__(pipeline, source)
        self.text_module: nn.Module = pipeline.text_encoder
        self.token_limit = pipeline.text_encoder.config.max_position_embeddings
        pipeline.vae.float()
        encoder: Any
        for encoder in self.text_encoders.values():
            encoder.set_use_kernels(False)

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        return {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}

    def spec(self) -> ModelSpec:
        channels = self.pipeline.vae.config.in_channels
        return self._spec(kind="text-to-image", channels=channels, clip_sample=False, guidance=self.guidance)

    def autoencoder(self) -> Autoencoder:
        return Autoencoder(self.pipeline.vae, self.stride)

    def refuse_if_incomplete(self) -> None:
        if self.lacks_vae and not self.replacement_vae:
            raise TrainerError(f"{self.source} has no autoencoder. To fine-tune it, give train one with --vae.")

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        assert spec.conditioning.text is not None
        self.check_clip_skip(spec.conditioning.text.clip_skip)
        self.clip_skip = spec.conditioning.text.clip_skip
        self.captions = ClipCaptions(spec.conditioning.text, self)
        return Conditioner([self.captions])

    def check_clip_skip(self, clip_skip: int) -> None:
        if clip_skip > (layers := self.pipeline.text_encoder.config.num_hidden_layers):
            raise TrainerError(f"--clip-skip is {clip_skip}, and this text encoder has {layers} layer(s).")

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        return {"text_encoder": self.pipeline.text_encoder}

    @property
    def empty_prompt_is_zeros(self) -> bool:
        """Whether zeros stand for the empty prompt, and not what the encoders make of it."""
        return False

    def text_settings(self) -> tuple[object, ...]:
        paddings = [tokenizer.pad_token_id for tokenizer in self.tokenizers]
        return *super().text_settings(), self.clip_skip, self.empty_prompt_is_zeros, paddings

    @contextmanager
    def text_encoder_on(self, device: torch.device) -> Iterator[Embed]:
        with visiting(self.text_module, device), torch.no_grad():
            yield lambda text: self.embed([text], torch.zeros(1, dtype=torch.bool, device=device))

    def embed(self, captions: Sequence[str], dropped: Tensor) -> Condition:
        """Return what the encoders make of the captions, or of the empty prompt where [n] `dropped` is true."""
        options = {"padding": "max_length", "max_length": self.token_limit, "truncation": True, "return_tensors": "pt"}
        tokens = [each(["", *captions], **options).input_ids.to(dropped.device) for each in self.tokenizers]
        chosen = [with_first_where(dropped, rows) for rows in tokens]
        with at_precision_of(self.text_module):
            embedded = self.embed_tokens(chosen).map_tensors(Tensor.float)
        if not self.empty_prompt_is_zeros:
            return embedded
        is_empty = (chosen[0] == tokens[0][:1]).all(dim=1)
        return embedded.map_tensors(lambda rows: rows.masked_fill(for_rows(is_empty, rows), 0))

    def embed_tokens(self, tokens: Sequence[Tensor]) -> Condition:
        """Return what the denoiser reads, from each tokenizer's [n, token_limit] tokens."""
        encoder = self.pipeline.text_encoder
        if self.clip_skip == 1:
            return Condition(text_embeddings=encoder(tokens[0]).last_hidden_state)
        states = encoder(tokens[0], output_hidden_states=True).hidden_states
        return Condition(text_embeddings=encoder.final_layer_norm(states[-self.clip_skip]))

    def unused_modules(self) -> list[nn.Module]:
        layers = self.pipeline.text_encoder.encoder.layers
        return list(layers[len(layers) + 1 - self.clip_skip :])

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(inputs, time.long(), condition.text_embeddings).sample

    def sampling_arguments(self, spec: ModelSpec) -> dict[str, object]:
        return {"clip_skip": self.clip_skip - 1} if self.clip_skip > 1 else {}  # diffusers counts the layers left out

    def write_pipeline(self, folder: Path, image_size: tuple[int, int]) -> None:
        """Write it so that transformers 4 reads it too: with the vocabularies as files, and with CLIP's full names."""
        super().write_pipeline(folder, image_size)
        for name, tokenizer in zip(("tokenizer", "tokenizer_2"), self.tokenizers, strict=False):
            tokenizer.backend_tokenizer.model.save(str(folder / name))
        state = self.pipeline.text_encoder.state_dict()
        tensors = {stored_path("text_encoder", name): tensor.contiguous() for name, tensor in state.items()}
        (folder / "text_encoder/model.safetensors").write_bytes(save(tensors, {"format": "pt"}))


class ClipCaptions(Captions):
    """Captions whose encoders are at hand, and encode at each call whatever is not in the cache.

    With `cache_text` the encoders are not among the model's modules. They stay on the CPU, and visit the device.
    """

    _family: StableDiffusion

    def encode(self, condition: Condition, dropped: Tensor) -> Condition:
        assert condition.captions is not None
        if self._cache and all(text in self._cache for text in condition.captions):
            return super().encode(condition, dropped)
        with visiting(self._family.text_module, dropped.device) if self._spec.cache_text else nullcontext():
            return self._family.embed(condition.captions, dropped)._replace(framing=condition.framing)

    def modules(self) -> dict[str, nn.Module]:
        return {} if self._spec.cache_text else {"text_encoder": self._family.text_module}

    def groups(self) -> dict[str, nn.Module]:
        return {"text": self._family.text_module} if self._spec.train_text_encoder else {}
