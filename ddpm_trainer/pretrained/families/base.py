"""What the adapter of a family of diffusers pipelines provides, and the backbone that all of them share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.objectives import Objective
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.models.backbones import Backbone, NoisyImages
from ddpm_trainer.models.codecs import Codec
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.pretrained.stored import sampled_fingerprint

EXPORT_FOLDER = "path/to/this/folder"
"""What stands for an export's own folder in the code on its card."""

PIPELINE_INDEX = "model_index.json"

ADAPTER = "default"
"""peft's name for a layer's only adapter."""


class Family(ABC):
    """One loaded pipeline, as the parts of one of our models."""

    class_names: ClassVar[tuple[str, ...]]
    """The pipeline classes that have this layout."""
    denoiser_name: ClassVar[str]
    """What the pipeline calls its denoiser, which is also the name of its parameter group."""

    schedule_hash: str
    """A hash of the settings of the noise schedule that it came with."""
    variant: str | None = None
    """Which of a repository's weights were loaded, if not the plain ones."""
    adjusting_code = ""
    """For a model card: the lines that do to a stock `pipeline` what has been done to this one since it was loaded."""

    def __init__(self, pipeline: Any, source: str) -> None:
        self.pipeline = pipeline
        self.source = source
        """Where to find the same pipeline again. On the Hub, that is its name with the very commit."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return a copy that shares all frozen weights, also those of encoders that are kept outside the model."""
        memo |= {id(each): each for module in self.modules for each in module.parameters() if not each.requires_grad}
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @classmethod
    def loading_options(cls) -> dict[str, Any]:
        """Return further arguments for the pipeline, such as None for a component that is never needed."""
        return {}

    @classmethod
    @abstractmethod
    def open(cls, pipeline_class: Any, folder: Path, variant: str | None, source: str) -> Self:
        """Return the pipeline in a folder, with its weights in the precision in which they are stored."""

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Return the spec of the pipeline as it is, with the sampling that suits it."""

    @abstractmethod
    def objective(self, spec: ModelSpec) -> Objective:
        """Return what its denoiser has learnt to predict, and at which noise levels."""

    @abstractmethod
    def codec(self, spec: ModelSpec) -> Codec:
        """Return the map between its images and what its denoiser works on."""

    @abstractmethod
    def conditioner(self, spec: ModelSpec) -> Conditioner:
        """Return what makes its denoiser's further inputs."""

    @abstractmethod
    def call_denoiser(self, inputs: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """Return its prediction of the objective's target, from [n, channels, height, width] and a time of 0..1000."""

    @abstractmethod
    def write_pipeline(self, folder: Path, image_size: tuple[int, int]) -> None:
        """Write the whole pipeline, which has no adapters."""

    @abstractmethod
    def write_adapter(self, folder: Path) -> str:
        """Write the LoRA adapters, and return the code that attaches them to `pipeline`."""

    @property
    @abstractmethod
    def size_multiple(self) -> int:
        """What an image's sides must be a multiple of."""

    @property
    @abstractmethod
    def native_size(self) -> tuple[int, int]:
        """The height and width that it was trained at, in pixels."""

    @property
    def denoiser(self) -> Any:
        return getattr(self.pipeline, self.denoiser_name)

    @property
    def modules(self) -> list[nn.Module]:
        """All of its loaded components that have weights."""
        return [component for component in self.pipeline.components.values() if isinstance(component, nn.Module)]

    @property
    def stride(self) -> int:
        """The pixels to a side of one position of the denoiser's input."""
        return getattr(self.pipeline, "vae_scale_factor", 1)

    def weights(self) -> Iterator[Tensor]:
        for module in self.modules:
            yield from module.parameters()

    def fingerprint(self) -> str:
        return sampled_fingerprint(self.weights())

    def block_layers(self) -> list[str] | None:
        """Return the paths of the denoiser's layers that LoRA adapts by default. None is for those of attention."""
        return None

    def unused_modules(self) -> list[nn.Module]:
        """Return the layers that the prediction does not depend on. They get no gradient, which DDP would wait for."""
        return []

    def limit_guided(self, guided: Tensor, strong: Tensor, noisy: Tensor) -> Tensor:
        """Return what the pipeline makes of a guided estimate of the clean image. See `Backbone.limit_guided`."""
        return guided

    def check_size(self, image_size: tuple[int, int]) -> None:
        if any(side % self.size_multiple for side in image_size):
            raise TrainerError(f"This model needs an --image-size that is a multiple of {self.size_multiple}.")

    def _refuse_layout(self, checks: dict[str, object]) -> None:
        """Refuse a pipeline whose class is supported, but which would train or sample wrongly."""
        if faults := [fault for fault, is_found in checks.items() if is_found]:
            raise TrainerError(f"{self.source} {faults[0]}, and that layout is not supported.")


class PipelineBackbone(Backbone):
    """The denoiser of a pipeline."""

    def __init__(self, family: Family) -> None:
        self.family = family

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        with at_precision_of(self.family.denoiser):
            prediction = self.family.call_denoiser(images.network_input, images.time, condition)
        return prediction.float()

    def limit_guided(self, guided: Tensor, strong: Tensor, noisy: Tensor) -> Tensor:
        return self.family.limit_guided(guided, strong, noisy)

    def modules(self) -> dict[str, nn.Module]:
        return {"network": self.family.denoiser}

    def groups(self) -> dict[str, nn.Module]:
        return {self.family.denoiser_name: self.family.denoiser}


def adapted_layers(module: nn.Module) -> dict[str, Any]:
    """Return the layers whose adapters train, by their paths in the module."""
    kind = import_extra("peft.tuners.lora", "pretrained").LoraLayer
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, kind)}
    return {path: layer for path, layer in layers.items() if layer.lora_A[ADAPTER].weight.requires_grad}


def linear_layers_in_blocks(denoiser: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers in a transformer's stacks of blocks, by their paths."""
    stacks = [(name, each) for name, each in denoiser.named_children() if isinstance(each, nn.ModuleList)]
    layers = (pair for name, stack in stacks for pair in stack.named_modules(prefix=name))
    return {path: layer for path, layer in layers if isinstance(layer, nn.Linear)}


def at_precision_of(module: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which a module that has weights in half precision takes fp32 inputs and adapters."""
    half = next((each for each in module.parameters() if each.dtype in (torch.float16, torch.bfloat16)), None)
    return nullcontext() if half is None else torch.autocast(half.device.type, half.dtype)
