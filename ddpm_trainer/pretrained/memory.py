"""Counting the memory of a training step without taking it.

The step runs on fake tensors, which have shapes and no data, and every tensor is counted from its making to its
release. A device's own overhead and the workspace of its kernels are not in the count.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.frozen import at_precision_of

_COPIES_OF_A_TRAINED_WEIGHT = 4  # its gradient, AdamW's two moments, and the EMA


class StepMemory(NamedTuple):
    """Bytes on the device at the peak of a step."""

    weights: int
    training_state: int
    """Gradients, the optimizer's state and the EMA."""
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def count_step(model: DiffusionModel, family: StableDiffusion, images: int = 1) -> StepMemory:
    """Return what a step needs with this many images in a micro-batch. The model must be on the CPU.

    The activations are those of the denoiser, and of the text encoders if they train.
    """
    assert model.spec.conditioning.text is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tracker = _PeakBytes()
    with FakeTensorMode(allow_non_fake_inputs=True), register_module_forward_pre_hook(_norm_in_fp32), tracker:
        tokens = [torch.zeros(images, family.token_limit, dtype=torch.long) for _ in family.tokenizers]
        with torch.set_grad_enabled(model.spec.conditioning.text.train_text_encoder):
            condition = _embed(family, tokens)
        tracker.forget_peak()  # with frozen text encoders, only their output is part of the step
        with at_precision_of(model.network):
            noisy, timesteps = torch.zeros(images, *model.noise_shape), torch.zeros(images, dtype=torch.long)
            loss = family.call_denoiser(noisy, timesteps, condition).float().square().mean()
        torch.autograd.grad(loss, trained)
    return StepMemory(_bytes_of(model.parameters()), _COPIES_OF_A_TRAINED_WEIGHT * _bytes_of(trained), tracker.peak)


def _embed(family: StableDiffusion, tokens: list[Tensor]) -> Condition:
    with at_precision_of(family.text_module):
        return family.embed(tokens)


def _bytes_of(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)


class _PeakBytes(TorchDispatchMode):
    """Follows the bytes of the tensors that operators make."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._live = 0
        self.peak = 0

    def forget_peak(self) -> None:
        self.peak = self._live

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        outputs = operator(*arguments, **(options or {}))
        if not any(output.alias_info for output in operator._schema.returns):  # a view or a change in place is free
            for tensor in tree_leaves(outputs):
                if isinstance(tensor, Tensor):
                    self._add(tensor.untyped_storage())
        return outputs

    def _add(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._seen:
            self._seen.add(storage)
            self._live += storage.nbytes()
            self.peak = max(self.peak, self._live)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self._live -= size


def _norm_in_fp32(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    """Give a normalisation its input in fp32, as autocast does on CUDA and not on a CPU. It is then kept in fp32."""
    return inputs[0].float() if isinstance(module, nn.GroupNorm | nn.LayerNorm) else None
