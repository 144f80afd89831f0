"""Unconditional pipelines in pixels, such as google/ddpm-cifar10-32."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import import_extra
from ddpm_trainer.models.codecs import Codec, Identity
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.pretrained.families.base import ADAPTER, EXPORT_FOLDER, adapted_layers
from ddpm_trainer.pretrained.families.ddpm import DdpmFamily


class Unconditional(DdpmFamily):
    """A UNet2DModel and a scheduler."""

    class_names = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")

    def __init__(self, pipeline: Any, source: str) -> None:
        super().__init__(pipeline, source)
        self.denoiser.float()

    def spec(self) -> ModelSpec:
        channels = self.denoiser.config.in_channels
        return self._spec(kind="pipeline", channels=channels, clip_sample=self.scheduler.config.clip_sample)

    def codec(self, spec: ModelSpec) -> Codec:
        return Identity()

    def conditioner(self, spec: ModelSpec) -> Conditioner:
        return Conditioner([])

    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(inputs, time.long()).sample

    def write_adapter(self, folder: Path) -> str:
        """Write peft's own format, since these pipelines have no `load_lora_weights`."""
        own = self.denoiser.peft_config[ADAPTER]
        # Only the settings that every version of peft knows.
        config = {"r": own.r, "lora_alpha": own.lora_alpha, "target_modules": [*adapted_layers(self.denoiser)]}
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config, indent=2))
        state = import_extra("peft", "pretrained").get_peft_model_state_dict(self.denoiser)
        weights = {f"base_model.model.{name}": tensor for name, tensor in state.items()}
        (folder / "adapter_model.safetensors").write_bytes(save(weights, {"format": "pt"}))
        return f'import peft\n\npeft.PeftModel.from_pretrained(pipeline.unet, "{EXPORT_FOLDER}")  # in place\n'
