"""What the adapter of a family of diffusers pipelines provides, and the backbone that all of them share."""

import copy
import json
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import Prediction
from ddpm_trainer.config.sampling import SamplerName
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.backbones import Backbone, NoisyImages
from ddpm_trainer.models.codecs import Codec
from ddpm_trainer.models.conditioning import Conditioner

PREDICTIONS: dict[str, Prediction] = {"epsilon": "noise", "sample": "clean", "v_prediction": "v"}
"""Our name for each of diffusers' prediction types."""

_DEFAULT_SAMPLER: SamplerName = "dpmpp-2m"

EXPORT_FOLDER = "path/to/this/folder"
"""What stands for an export's own folder in the code on its card."""

_SCHEDULE_KEYS = (
    *("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "trained_betas"),
    *("rescale_betas_zero_snr", "prediction_type"),
)
ADAPTER = "default"
"""peft's name for a layer's only adapter."""


class Family(ABC):
    """One loaded pipeline, as the parts of one of our models."""

    class_names: ClassVar[tuple[str, ...]]
    """The pipeline classes that have this layout."""
    added_conditions: ClassVar[str | None] = None
    """The U-Net's `addition_embed_type`."""

    variant: str | None = None
    """Which of a repository's weights were loaded, if not the plain ones."""
    adjusting_code = ""
    """For a model card: the lines that do to a stock `pipeline` what has been done to this one since it was loaded."""

    def __init__(self, pipeline: Any, source: str) -> None:
        self.pipeline = pipeline
        self.source = source
        """Where to find the same pipeline again. On the Hub, that is its name with the very commit."""
        schedule = json.loads(pipeline.scheduler.to_json_string())
        _check_layout(source, pipeline, schedule, self.added_conditions)
        self.scheduler = import_extra("diffusers", "pretrained").DDPMScheduler.from_config(schedule)
        """The process that the pipeline was trained on, whichever sampler it came with."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return a copy that shares all frozen weights, also those of encoders that are kept outside the model."""
        memo |= {id(each): each for module in self.modules for each in module.parameters() if not each.requires_grad}
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        """Return further arguments for `from_pretrained`."""
        return {}

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Return the spec of the pipeline as it is, with the sampling that suits it."""

    @abstractmethod
    def codec(self, spec: ModelSpec) -> Codec:
        """Return the map between its images and what its denoiser works on."""

    @abstractmethod
    def conditioner(self, spec: ModelSpec) -> Conditioner:
        """Return what makes its denoiser's further inputs."""

    @abstractmethod
    def call_denoiser(self, inputs: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        """Return its denoiser's prediction."""

    @abstractmethod
    def write_adapter(self, adapted: dict[str, nn.Module], folder: Path) -> str:
        """Write the LoRA adapters of these parameter groups, and return the code that attaches them to `pipeline`."""

    @property
    def modules(self) -> list[nn.Module]:
        """All of its components that have weights."""
        return [component for component in self.pipeline.components.values() if isinstance(component, nn.Module)]

    @property
    def text_encoders(self) -> dict[str, nn.Module]:
        """Its text encoders, by their names in the pipeline."""
        return {}

    def unused_modules(self) -> list[nn.Module]:
        """Return the layers that the prediction does not depend on. They get no gradient, which DDP would wait for."""
        return []

    @property
    def schedule_hash(self) -> str:
        """A hash of the settings of its noise schedule. Their results could round otherwise on another CPU."""
        settings = json.dumps([self.scheduler.config[key] for key in _SCHEDULE_KEYS])
        return hash_of_bytes([settings.encode()], digits=16)

    @property
    def stride(self) -> int:
        """The pixels to a side of one position of the denoiser's input."""
        return getattr(self.pipeline, "vae_scale_factor", 1)

    @property
    def size_multiple(self) -> int:
        """What an image's sides must be a multiple of."""
        halvings = len(self.pipeline.unet.config.block_out_channels) - 1
        return self.stride * 2**halvings

    def check_size(self, image_size: tuple[int, int]) -> None:
        if any(side % self.size_multiple for side in image_size):
            raise TrainerError(f"This model needs an --image-size that is a multiple of {self.size_multiple}.")

    @property
    def native_size(self) -> tuple[int, int]:
        """The height and width that it was trained at, in pixels."""
        size = self.pipeline.unet.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return self.stride * height, self.stride * width

    @property
    def prediction(self) -> Prediction:
        return PREDICTIONS[self.scheduler.config.prediction_type]

    def _spec(self, **own: Any) -> ModelSpec:
        """Return the spec of the pipeline as it is, from what all families state alike and these settings."""
        schedule = {"objective": "ddpm", "prediction": self.prediction, "timesteps": len(self.scheduler.alphas_cumprod)}
        return ModelSpec.of(Layer({"image_size": list(self.native_size), "sampler": _DEFAULT_SAMPLER} | schedule | own))


class PipelineBackbone(Backbone):
    """The denoiser of a pipeline."""

    def __init__(self, family: Family) -> None:
        self.family = family

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        with at_precision_of(self.family.pipeline.unet):
            prediction = self.family.call_denoiser(images.network_input, images.time.long(), condition)
        return prediction.float()

    def modules(self) -> dict[str, nn.Module]:
        return {"network": self.family.pipeline.unet}

    def groups(self) -> dict[str, nn.Module]:
        return {"unet": self.family.pipeline.unet}


def _check_layout(source: str, pipeline: Any, schedule: dict[str, Any], added_conditions: str | None) -> None:
    """Refuse a pipeline whose class is supported, but which would train or sample wrongly."""
    unet = pipeline.unet.config
    has_other_conditions = unet.get("addition_embed_type") != added_conditions or unet.get("time_cond_proj_dim")
    checks = {
        f"uses {type(pipeline.scheduler).__name__}, which has no DDPM schedule": "beta_schedule" not in schedule,
        f"predicts {schedule.get('prediction_type')}": schedule.get("prediction_type", "epsilon") not in PREDICTIONS,
        f"has a U-Net from {unet.in_channels} channels to {unet.out_channels}": unet.in_channels != unet.out_channels,
        "needs class labels": unet.get("num_class_embeds") or unet.get("class_embed_type"),
        "needs further conditions": has_other_conditions,
        "does not state its image size": unet.sample_size is None,
    }
    if faults := [fault for fault, is_found in checks.items() if is_found]:
        raise TrainerError(f"{source} {faults[0]}, and that layout is not supported.")


def adapted_layers(module: nn.Module) -> dict[str, Any]:
    """Return the layers whose adapters train, by their paths in the module."""
    kind = import_extra("peft.tuners.lora", "pretrained").LoraLayer
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, kind)}
    return {path: layer for path, layer in layers.items() if layer.lora_A[ADAPTER].weight.requires_grad}


def at_precision_of(module: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which a module whose own weights are in half precision takes fp32 inputs and adapters."""
    weight = next(module.parameters())
    return nullcontext() if weight.dtype == torch.float32 else torch.autocast(weight.device.type, weight.dtype)
