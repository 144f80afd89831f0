"""Running the code for a GPU on a CPU, with a stand-in for a CUDA graph. It shows logic, and nothing of speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpm_trainer.training.metrics import StepTensors

# These read a value on the host, or give a shape that depends on one.
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPILE = nn.Module.compile


@contextmanager
def as_if_on_a_gpu() -> Iterator[None]:
    """Return a context in which the CPU does the little that a GPU does otherwise, and --capture records a `Tape`."""
    with (
        patch("ddpm_trainer.core.devices.GPU_TYPES", ("cuda", "cpu")),
        patch("ddpm_trainer.training.capture.CudaGraph", Tape),
    ):
        yield


@contextmanager
def rehearsing() -> Iterator[None]:
    """Return `as_if_on_a_gpu`, with a GPU's recipes, a compiler that only traces, and a brief timing for --minutes."""
    with (
        as_if_on_a_gpu(),
        patch("ddpm_trainer.core.distributed._WITH_CPU_DEFAULTS", ()),
        patch.object(nn.Module, "compile", partialmethod(_COMPILE, backend="eager")),
        patch("ddpm_trainer.training.calibration._LEAST_SECONDS", 0.1),
    ):
        yield


def waits_for_the_device(operator: Any, arguments: tuple[Any, ...]) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # only a mask gives a shape that depends on data
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return bool(_WAITING & set(operator.tags))


class Tape(TorchDispatchMode):
    """Records the operators of a call, and replays them as a CUDA graph would.

    No Python runs again: numbers and branches are frozen, and each operator reads and writes the very memory that it
    first did. Reading a value is an error. Unlike a graph's, its recording also runs the operators.
    """

    def __init__(self, work: Callable[[], StepTensors]) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Any, Any, Any]] = []
        work()  # the warm-up
        with self:
            self.results = work()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if waits_for_the_device(operator, arguments):
            raise RuntimeError(f"{operator} would wait for the device")
        # Aliases, so that a tensor which is later given other memory is not followed there.
        inputs = tree_map_only(Tensor, Tensor.detach, (arguments, options or {}))
        results = operator(*arguments, **(options or {}))
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._calls.append((operator, *inputs, tree_map_only(Tensor, Tensor.detach, results)))
        return results

    @torch.no_grad()
    def replay(self) -> None:
        for operator, arguments, options, first_results in self._calls:
            results = operator(*arguments, **options)
            for first, new in zip(tree_leaves(first_results), tree_leaves(results), strict=True):
                if isinstance(first, Tensor) and first.data_ptr() != new.data_ptr():
                    first.copy_(new)
