"""The exponential moving average (EMA) of the trainable weights, in fp32."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from ema_pytorch import EMA
from torch import Tensor, nn

from ddpm_trainer.config.update import UpdateOptions


class PowerEma(EMA):
    """An EMA with EDM2's power profile. It holds no frozen tensor and no buffer, so a large base is never copied."""

    def __init__(self, model: nn.Module, spec: UpdateOptions) -> None:
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        copies = {name: _frozen_fp32_copy(parameter) for name, parameter in trainable.items()}
        super().__init__(
            _tree_of(trainable),
            ema_model=_tree_of(copies),
            beta=spec.ema_decay,
            power=spec.ema_power,
            update_every=1,
            update_after_step=0,
            include_online_model=False,
            coerce_dtype=True,
        )
        self._live: list[Tensor] = list(trainable.values())
        self._averages: list[Tensor] = list(copies.values())

    @torch.no_grad()
    def update_moving_average(self, *_: Any) -> None:
        """Update from lists that were made once. On a small network, making them takes longer than the update."""
        torch._foreach_lerp_(self._averages, self._live_in_fp32(), 1 - self.get_current_decay())

    def _live_in_fp32(self) -> list[Tensor]:
        pairs = zip(self._live, self._averages, strict=True)
        return [live if live.dtype == average.dtype else live.to(average.dtype) for live, average in pairs]

    def get_current_decay(self) -> float:
        """Return the power profile's decay (Karras et al., 2023, arXiv 2312.02696, equation 2), under a ceiling.

        It averages over the same share of a run at any length, so early grids are not stale.
        """
        return self._decay_at(max(1, int(self.step)))

    def next_decay(self) -> float:
        """Return the decay of the update that is to come."""
        return self._decay_at(int(self.step) + 1)

    def _decay_at(self, update: int) -> float:
        return min(self.beta, (1 - 1 / update) ** (self.power + 1))

    @torch.no_grad()
    def move_by(self, weight: Tensor) -> None:
        """Do the arithmetic of `update`, with 1 - decay in a tensor on the device. `count_update` does the rest."""
        # With a tensor as its weight, foreach's lerp would take a launch for each parameter.
        moves = torch._foreach_sub(self._live_in_fp32(), self._averages)
        torch._foreach_mul_(moves, weight)
        torch._foreach_add_(self._averages, moves)

    def count_update(self) -> None:
        self.step += 1
        self.initted.fill_(value=True)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load our part of a saved state. Another trainer's holds more."""
        self.load_state_dict({key: state[key] for key in self.state_dict()})

    @contextmanager
    def swapped_in(self, model: nn.Module) -> Iterator[None]:
        """Swap the EMA into the live model, in evaluation mode. Afterwards the model is just as it was."""
        parameters = list(self.model.parameters())
        live = [parameter.data for parameter in parameters]
        modes = {module: module.training for module in model.modules()}
        buffers = BufferSnapshot(model)
        try:
            for parameter, average in zip(parameters, self.ema_model.parameters(), strict=True):
                parameter.data = average.data.to(parameter.dtype)
            model.eval()
            with torch.no_grad(), eagerly():
                yield
        finally:
            for parameter, data in zip(parameters, live, strict=True):
                parameter.data = data
            for module, mode in modes.items():
                module.training = mode
            buffers.restore()


class BufferSnapshot:
    """A copy of a model's buffers, to undo what forward passes do to running statistics and the like."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, value in self._saved:
            setattr(module, name, buffer.copy_(value))


def eagerly() -> Any:
    """Return a context in which compiled modules run as plain ones."""
    return torch.compiler.set_stance("force_eager")


def _frozen_fp32_copy(parameter: Tensor) -> nn.Parameter:
    """Return a copy in at least fp32. In bf16, an EMA with a decay of 0.999 would not move at all."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return nn.Parameter(parameter.detach().to(dtype, copy=True), requires_grad=False)


def _tree_of(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """Return bare modules that hold these parameters under these names."""
    root = nn.Module()
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        module: Any = root
        for child in path:
            module = module._modules.setdefault(child, nn.Module())
        module._parameters[leaf] = parameter
    return root
