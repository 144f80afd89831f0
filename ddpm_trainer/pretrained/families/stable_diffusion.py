"""Text-to-image pipelines in the layout of Stable Diffusion 1 and 2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import import_extra
from ddpm_trainer.models.codecs import Autoencoder, Codec
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.pretrained.adapters import ADAPTER, adapted_layers
from ddpm_trainer.pretrained.captions import Captions
from ddpm_trainer.pretrained.families.base import EXPORT_FOLDER, Family
from ddpm_trainer.pretrained.frozen import OffDeviceAutoencoder

_ADAPTER_FILE = "pytorch_lora_weights.safetensors"


class StableDiffusion(Family):
    """A U-Net in an autoencoder's latents, which attends to the last layer of one CLIP text encoder."""

    class_names: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    guidance: ClassVar = 7.5
    """The pipeline's own default."""
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te"}
    """What kohya's format calls each component."""
    kohya_has_ldm_names: ClassVar = False
    """Whether that format names the U-Net's layers as the original code does, and not as diffusers does."""

    replacement_vae: AutoencoderOptions | None = None
    """What stands in the place of its own autoencoder, if anything."""

    def __init__(self, pipeline: Any, source: str) -> None:
        super().__init__(pipeline, source)
        self.text_module: nn.Module = pipeline.text_encoder
        pipeline.vae.float()
        encoder: Any
        for encoder in self.text_encoders.values():
            encoder.set_use_kernels(False)

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        return {"safety_checker": None, "requires_safety_checker": False}

    def spec(self) -> ModelSpec:
        channels = self.pipeline.vae.config.in_channels
        return self._spec(kind="text-to-image", channels=channels, clip_sample=False, guidance=self.guidance)

    def codec(self, spec: ModelSpec) -> Codec:
        assert spec.conditioning.text is not None
        kind = OffDeviceAutoencoder if spec.conditioning.text.cache_latents else Autoencoder
        return kind(self.pipeline.vae, self.stride)

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        assert spec.conditioning.text is not None
        self.captions = Captions(spec.conditioning.text, self)
        return Conditioner([self.captions])

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        return {"text_encoder": self.pipeline.text_encoder}

    @property
    def tokenizers(self) -> list[Any]:
        return [self.pipeline.tokenizer]

    @property
    def token_limit(self) -> int:
        return self.pipeline.text_encoder.config.max_position_embeddings

    @property
    def empty_prompt_is_zeros(self) -> bool:
        return False

    def embed(self, tokens: Sequence[Tensor]) -> Condition:
        return Condition(text_embeddings=self.pipeline.text_encoder(tokens[0])[0])

    def call_denoiser(self, inputs: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        return self.pipeline.unet(inputs, timesteps, condition.text_embeddings).sample

    def write_adapter(self, adapted: dict[str, nn.Module], folder: Path) -> str:
        peft = import_extra("peft", "pretrained")
        arguments: dict[str, Any] = {}
        for component in self.kohya_prefixes:
            if not (layers := adapted_layers(getattr(self.pipeline, component))):
                continue
            arguments[f"{component}_lora_layers"] = {
                f"{path}.{half}.weight": getattr(layer, half)[ADAPTER].weight.detach()
                for path, layer in layers.items()
                for half in ("lora_A", "lora_B")
            }
            # Without this, alpha is taken to equal the rank, and the adapter loads at the wrong strength.
            first = next(iter(layers.values()))
            config = peft.LoraConfig(r=first.r[ADAPTER], lora_alpha=first.lora_alpha[ADAPTER], target_modules=[*layers])
            arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
        self.pipeline.save_lora_weights(folder, **arguments)
        return f'pipeline.load_lora_weights("{EXPORT_FOLDER}", weight_name="{_ADAPTER_FILE}")\n'
