"""The moving average of the trainable weights, in fp32."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from ema_pytorch import EMA
from torch import Tensor, nn


class PowerEma(EMA):
    """Holds no frozen tensor and no buffer, so a large base model is never copied. See `swapped_in`."""

    def __init__(self, model: nn.Module, ceiling: float, power: float) -> None:
        trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        copies = {name: nn.Parameter(_widened_copy(each), requires_grad=False) for name, each in trainable.items()}
        super().__init__(
            _tree_of(trainable),
            ema_model=_tree_of(copies),
            beta=ceiling,
            power=power,
            update_every=1,
            update_after_step=0,
            include_online_model=False,
            use_foreach=True,
            coerce_dtype=True,
        )
        self._listed = {tree: list(tree.named_parameters()) for tree in (self.model, self.ema_model)}

    def get_params_iter(self, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
        """Listed once: on a small network, walking the modules at every update takes longer than the update."""
        return self._listed[model]

    def get_buffers_iter(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        return []

    def get_current_decay(self) -> float:
        """EDM2's power profile (Karras et al., 2023, arXiv 2312.02696, equation 2), under a ceiling.

        It averages over the same share of a run at any length, so early grids are not stale.
        """
        return min(self.beta, (1 - 1 / max(1, int(self.step))) ** (self.power + 1))

    def restore(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict({key: state[key] for key in self.state_dict()})

    @contextmanager
    def swapped_in(self, model: nn.Module) -> Iterator[None]:
        """Lend the averages to the live model, in evaluation mode. Afterwards it is just as it was."""
        pairs = list(zip(self.model.parameters(), self.ema_model.parameters(), strict=True))
        live, modes = [each.data for each, _ in pairs], {module: module.training for module in model.modules()}
        buffers = BufferSnapshot(model)
        try:
            for parameter, average in pairs:
                parameter.data = average.data.to(parameter.dtype)
            model.eval()
            with torch.no_grad(), eagerly():
                yield
        finally:
            for (parameter, _), data in zip(pairs, live, strict=True):
                parameter.data = data
            for module, mode in modes.items():
                module.training = mode
            buffers.restore()


class BufferSnapshot:
    """Undoes what forward passes did to running statistics and the like."""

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
    """A context in which compiled modules run as plain ones."""
    return torch.compiler.set_stance("force_eager")


def _widened_copy(parameter: Tensor) -> Tensor:
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)


def _tree_of(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """Bare modules that hold these parameters under these names."""
    root = nn.Module()
    for name, parameter in parameters.items():
        *path, leaf = name.split(".")
        module: Any = root
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        module._parameters[leaf] = parameter
    return root
