"""The processes of a launch, and the few ways in which they talk."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import GradientAccumulationPlugin

from ddpm_trainer.core import console
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.errors import TrainerError, first_line

T = TypeVar("T")

_SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def under_launcher() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


@cache
def _side_channel(world: object) -> Any:
    """A group for small Python objects. It never times out, so the others can wait for slow work on one process."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def _connect(timeout: float) -> Accelerator:
    try:
        return Accelerator(
            # The plugin is the one way to overrule the environment's accumulation; the loop does its own.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            # accelerate takes exactly 600 s to mean "not set".
            kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=timeout, microseconds=1))],
        )
    except (ValueError, dist.DistError) as error:
        raise TrainerError(f"The launch could not be set up: {first_line(error)}") from error


class Distributed:
    def __init__(self, timeout: float, accelerator: Accelerator | None = None) -> None:
        self.accelerator = accelerator or _connect(timeout)
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.is_main = self.rank == 0
        device = self.accelerator.device
        self.device = torch.device("cpu") if device.type == "cpu" else device  # "cpu:0" is not equal to "cpu"
        if self.accelerator.distributed_type not in _SUPPORTED:
            raise TrainerError(f"{self.accelerator.distributed_type.value} is not supported; launch with plain DDP.")
        if int(os.environ.get("WORLD_SIZE", self.size)) != self.size:
            raise TrainerError(
                f"{os.environ['WORLD_SIZE']} processes were launched, but they are not connected. "
                "Without GPUs, set ACCELERATE_USE_CPU=true."
            )
        self._channel = _side_channel(dist.group.WORLD) if self.size > 1 else None

    def use_threads(self, threads: int | None) -> None:
        """The launcher sets OMP_NUM_THREADS=1 for its own reasons, which would leave a CPU run on one core."""
        if threads is None and under_launcher() and os.environ.get("OMP_NUM_THREADS") == "1":
            threads = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        # Always, since the call also stops MKL from choosing its own number, and every launch must round alike.
        torch.set_num_threads(threads or torch.get_num_threads())

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order, on every process."""
        if self._channel is None:
            return [value]
        values: list[Any] = [None] * self.size
        with explaining_lost_peers():
            dist.all_gather_object(values, value, group=self._channel)
        return values

    def share_out(self, title: str, batches: Sequence[range], work: Callable[[range], T]) -> list[T]:
        """The processes take the batches in turn. Each gets all the results, in order."""
        own, results = batches[self.rank :: self.size], []
        with console.ProgressBar(title, len(own), "batch") as bar:
            for batch in own:
                results.append(work(batch))
                bar.advance(int(self.is_main))
        by_rank = self.gather(results)
        return [by_rank[index % self.size][index // self.size] for index in range(len(batches))]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on the main process. All wait for it, and get its result or fail with it."""
        if self._channel is None:
            return work()
        outcome: list[Any] = [None, None]
        try:
            if self.is_main:
                outcome[0] = work()
        except Exception as error:
            outcome[1] = str(error) if isinstance(error, TrainerError) else f"Process 0 failed: {first_line(error)}"
            dist.broadcast_object_list(outcome, group=self._channel, src=0)
            raise
        with explaining_lost_peers():
            dist.broadcast_object_list(outcome, group=self._channel, src=0)
        if outcome[1] is not None:
            raise TrainerError(outcome[1])
        return outcome[0]

    def say(self, message: str) -> None:
        if self.is_main:
            console.say(message)

    def warn(self, message: str) -> None:
        if self.is_main:
            console.warn(message)


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise TrainerError(
            "Another process has failed or did not answer within --timeout. The same command resumes the run."
        ) from error


@contextmanager
def leaving_together() -> Iterator[None]:
    """Around a whole command. After a failure the group is left as it is, since closing it could wait on the others."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
        # A group's threads end only with its last reference. One that wakes while Python exits aborts the process.
        _side_channel.cache_clear()
        gc.collect()
