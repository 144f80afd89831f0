"""This process's copy of the model as the loop calls it: under autocast, perhaps compiled, and wrapped in DDP."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.core.devices import autocast
from ddpm_trainer.core.distributed import Distributed, explaining_lost_peers
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.ema import eagerly
from ddpm_trainer.training.feeds import MicroBatch

_WARM_UP = object()
"""In place of a batch, this asks for a loss of zero that reaches every parameter, and touches nothing else."""


class Replica:
    """Runs the forward passes of a step. The model itself stays bare, so that its state has plain names.

    Making one puts the model in training mode, and compiles it if that is asked for.
    """

    def __init__(
        self, model: nn.Module, distributed: Distributed, seed: int, precision: str, *, compiled: bool
    ) -> None:
        self._distributed = distributed
        self._seed = seed
        self._module: nn.Module = _ScalarsOfModel(model.train(), distributed, precision, compiled=compiled)

    def connect(self) -> None:
        """Wrap the model in DDP, so that from now on its gradients are averaged over the processes."""
        self._module = self._distributed.accelerator.prepare_model(self._module)
        if self._distributed.size > 1:
            # DDP regroups its buckets after the first backward pass, which with 3 or more processes changes the
            # rounding. Spending that pass here makes a resumed step round just as it would have.
            for _ in range(2):
                self._module(_WARM_UP)["loss"].backward()
        self._module.zero_grad()

    @contextmanager
    def accumulating(self, micro_batch: MicroBatch, *, is_last: bool) -> Iterator[None]:
        """Surround one forward and backward pass: seed its dropout, and exchange gradients only after the last."""
        self.seed(micro_batch)
        # DDP decides during the forward pass whether the backward pass synchronises.
        exchange = nullcontext() if is_last else self._distributed.accelerator.no_sync(self._module)
        with exchange, explaining_lost_peers():
            yield

    def seed(self, micro_batch: MicroBatch) -> None:
        """Seed the generators that dropout draws from, unless the micro-batch has no number."""
        if micro_batch.number is not None:
            seed_globals(self._seed, Purpose.FORWARD, micro_batch.number, self._distributed.device)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the loss and the model's other scalars."""
        return self._module(batch)

    def loss_weight(self, micro_batch: MicroBatch) -> float:
        """Return the factor on a micro-batch's loss that makes the step's gradient that of the global batch."""
        return micro_batch.share * self._distributed.size  # DDP divides by the size


class _ScalarsOfModel(nn.Module):
    """What DDP wraps: the model, with its precision set and its output in one form."""

    def __init__(self, model: nn.Module, distributed: Distributed, precision: str, *, compiled: bool) -> None:
        super().__init__()
        self.model = model
        self._distributed = distributed
        self._precision = precision
        self._compiled = compiled
        self._compiling_failed = False
        if compiled:
            model.compile()

    def forward(self, batch: Any) -> dict[str, Tensor]:
        if batch is _WARM_UP:
            sums = [parameter.sum().real for parameter in self.parameters() if parameter.requires_grad]
            return {"loss": 0 * torch.stack(sums).sum()}
        device = self._distributed.device
        with autocast(device, self._precision):  # which overrules the launcher's
            return scalars_of(self._call_compiled(batch) if self._compiled else self.model(batch), device)

    def _call_compiled(self, batch: Any) -> Any:
        if not self._compiling_failed:
            try:
                with _compiling_backward_too():
                    return self.model(batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._distributed.warn(f"Compiling failed, so the run goes on without it: {first_line(error)}")
                self._compiling_failed = True
        with eagerly():
            return self.model(batch)


def _compiling_backward_too() -> AbstractContextManager[object]:
    """Return a context in which the backward pass is compiled with the forward one, while a failure can be survived."""
    from torch._functorch import config

    switch = "force_non_lazy_backward_lowering"  # which older versions of torch lack
    return config.patch({switch: True}) if hasattr(config, switch) else nullcontext()


def scalars_of(output: Any, device: torch.device) -> dict[str, Tensor]:
    """Return a model's output as named fp32 scalars. Further entries that are not single numbers are left out."""
    entries = dict(output) if isinstance(output, Mapping) else {"loss": output}
    loss = entries.get("loss")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(output).__name__}"
        found += f" with the keys {list(output)}" if isinstance(output, Mapping) else ""
        raise TrainerError(f'forward(batch) must return one loss, or a mapping with "loss" in it. It returned {found}.')
    return {
        str(name): torch.as_tensor(value).reshape(()).to(device, torch.float32)
        for name, value in entries.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    }
