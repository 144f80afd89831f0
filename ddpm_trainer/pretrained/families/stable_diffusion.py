"""Text-to-image pipelines in the layout of Stable Diffusion 1 and 2."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ddpm_trainer.config.model import ModelSpec, describe_pipeline
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import import_extra
from ddpm_trainer.models.codecs import Autoencoder, Codec
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.pretrained.captions import Captions
from ddpm_trainer.pretrained.families.base import DEFAULT_SAMPLER, EXPORT_FOLDER, Family

_GUIDANCE = 7.5  # the pipeline's own default
_COMPONENT_OF_GROUP = {"unet": "unet", "text": "text_encoder"}


class StableDiffusion(Family):
    """A U-Net in an autoencoder's latents, which attends to one CLIP text encoder."""

    class_names = ("StableDiffusionPipeline",)

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        import_extra("transformers", "pretrained").utils.logging.disable_progress_bar()
        return {"safety_checker": None, "requires_safety_checker": False}

    def spec(self) -> ModelSpec:
        sampling = SamplingOptions(sampler=DEFAULT_SAMPLER, clip_sample=False, guidance=_GUIDANCE)
        channels = self.pipeline.vae.config.in_channels
        return describe_pipeline(self.native_size, channels, self.objective_spec, sampling, takes_prompts=True)

    def codec(self) -> Codec:
        return Autoencoder(self.pipeline.vae, self.stride)

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        assert spec.conditioning.text is not None
        return Conditioner([Captions(spec.conditioning.text, self.pipeline.tokenizer, self.pipeline.text_encoder)])

    def call_denoiser(self, inputs: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        return self.pipeline.unet(inputs, timesteps, condition.text_embeddings).sample

    def write_adapter(self, adapted: dict[str, nn.Module], folder: Path) -> str:
        peft = import_extra("peft", "pretrained")
        arguments = {}
        module: Any
        for group, module in adapted.items():
            component = _COMPONENT_OF_GROUP[group]
            arguments[f"{component}_lora_layers"] = peft.get_peft_model_state_dict(module)
            # Without this, alpha is taken to equal the rank, and the adapter loads at the wrong strength.
            arguments[f"{component}_lora_adapter_metadata"] = module.peft_config["default"].to_dict()
        self.pipeline.save_lora_weights(folder, **arguments)
        return f'pipeline.load_lora_weights("{EXPORT_FOLDER}")\n'
