"""The parts of one update: accumulate, clip, and then apply or discard."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpm_trainer.core.distributed import Distributed, explaining_lost_peers
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.ema import BufferSnapshot, eagerly
from ddpm_trainer.training.feeds import MicroBatches
from ddpm_trainer.training.optimizers import Groups

_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def scalars_of(output: Any, device: torch.device) -> dict[str, Tensor]:
    """A model's output as named fp32 scalars. Further entries that are not single numbers are left out."""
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


class Loss(nn.Module):
    """What DDP wraps. The model itself stays bare, so its state has plain names and it can sample on one process."""

    def __init__(self, model: nn.Module, distributed: Distributed, precision: str, compiled: bool) -> None:
        super().__init__()
        self.model, self._distributed, self._dtype, self._compiled = model, distributed, _DTYPES[precision], compiled
        self._fallen_back = False
        if compiled:
            model.compile()

    def forward(self, batch: Any) -> dict[str, Tensor]:
        if batch is None:  # a loss of zero that reaches every parameter, and touches nothing else
            return {
                "loss": 0 * torch.stack([each.sum().real for each in self.parameters() if each.requires_grad]).sum()
            }
        device = self._distributed.device
        with torch.autocast(device.type, self._dtype, enabled=bool(self._dtype)):  # which overrules the launcher's
            return scalars_of(self._call_compiled(batch) if self._compiled else self.model(batch), device)

    def _call_compiled(self, batch: Any) -> Any:
        if not self._fallen_back:
            try:
                return self.model(batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._distributed.warn(f"Compiling failed, so the run goes on without it: {first_line(error)}")
                self._fallen_back = True
        with eagerly():
            return self.model(batch)


class Updater:
    def __init__(self, loss: Loss, optimizer: Optimizer, groups: Groups, scaler: torch.amp.GradScaler) -> None:
        self._model, self._loss, self._optimizer, self._groups = loss.model, loss, optimizer, groups
        self._scaler = scaler
        self._wrapped: nn.Module = loss
        self._buffers: BufferSnapshot | None = None

    def connect(self, distributed: Distributed) -> None:
        """Wrap the model so that its gradients are averaged over the processes."""
        self._wrapped = distributed.accelerator.prepare_model(self._loss)
        if distributed.size > 1:
            # DDP regroups its buckets after the first backward pass, which with 3 or more processes changes the
            # rounding. Spending that pass here makes a resumed step round just as it would have.
            for _ in range(2):
                self._wrapped(None)["loss"].backward()
        self._model.zero_grad()

    def accumulate(
        self, seed: int, step: int, micro_batches: MicroBatches, distributed: Distributed
    ) -> dict[str, Tensor]:
        """Leaves the global batch's gradient on every process. Returns this process's part of each scalar's mean."""
        self._buffers = BufferSnapshot(self._model)
        totals: dict[str, Any] = defaultdict(float)
        count = len(micro_batches)
        for index, (batch, share) in enumerate(micro_batches):
            seed_globals(
                seed, Purpose.FORWARD, (step * distributed.size + distributed.rank) * count + index, distributed.device
            )
            # Only the last backward pass synchronises; DDP decides that during the forward pass.
            syncing = distributed.accelerator.no_sync(self._wrapped) if index < count - 1 else nullcontext()
            with syncing, explaining_lost_peers():
                scalars = self._wrapped(batch)
                self._scaler.scale(scalars["loss"] * (share * distributed.size)).backward()  # DDP divides by the size
            for name, value in scalars.items():
                totals[name] += share * value.detach()
        return totals

    def clip(self, training_groups: Collection[str], limit: float) -> Tensor:
        """Unscale and clip, once. Returns the norm from before, which is the same on every process."""
        training = []
        for name, parameters in self._groups.items():
            for parameter in parameters:
                if name not in training_groups:
                    parameter.grad = None  # at a rate of zero, momentum and decay would still move it
                elif parameter.grad is not None:
                    training.append(parameter)
        if not training:
            raise TrainerError("The loss does not depend on any parameter that is being trained.")
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.get_total_norm([each.grad for each in training if each.grad is not None])
        if limit and not (norm.is_cpu and norm + 1e-6 <= limit):  # on another device, asking would be a wait
            nn.utils.clip_grads_with_norm_(training, limit, norm)
        return norm

    def apply(self) -> None:
        self._optimizer.step()
        self._finish()

    def discard(self) -> None:
        if self._buffers:
            self._buffers.restore()
        self._finish()

    def _finish(self) -> None:
        self._scaler.update()  # which backs off if unscaling found an overflow
        self._model.zero_grad()


@contextmanager
def explaining_memory_errors(accumulate: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise TrainerError(
            f"Out of memory. Try --accumulate {2 * accumulate}, which takes the same batch in smaller parts, "
            "or --activation-checkpointing."
        ) from error
