"""The processes of a launch, and the few ways in which they talk."""

import atexit
import io
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import GradientAccumulationPlugin, parse_flag_from_env
from torch import Tensor

from ddpm_trainer.core import console
from ddpm_trainer.core.devices import check_device, is_gpu, memory_of, unusable_gpu_warning
from ddpm_trainer.errors import TrainerError, first_line

T = TypeVar("T")

_SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_WITH_CPU_DEFAULTS = ("cpu", "mps")
_AS_GOOD_AS_NEVER = timedelta(days=20)
_SIDE_CHANNELS: dict[object, Any] = {}
"""By the world's group. Nothing else may keep one, or `_close_side_channel` cannot end its threads."""


class _Outcome(NamedTuple):
    """What came of work on the main process."""

    result: Any = None
    failure: str | None = None


class Distributed:
    """This process among those of its launch. A single process is a launch of one, and sends no messages."""

    def __init__(self, timeout: float, accelerator: Accelerator | None = None, device_type: str | None = None) -> None:
        """`device_type` is the kind of device that the user has asked for, if any."""
        self.accelerator = accelerator or _connect(timeout, cpu=device_type == "cpu")
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        self.is_main = self.rank == 0
        device = self.accelerator.device
        self.device = torch.device("cpu") if device.type == "cpu" else device  # "cpu:0" is not equal to "cpu"
        self.on_cpu = device.type in _WITH_CPU_DEFAULTS
        """Whether a new run gets a CPU's defaults. Apple's GPU is far from the cards that the others are for."""
        if self.accelerator.distributed_type not in _SUPPORTED:
            raise TrainerError(f"{self.accelerator.distributed_type.value} is not supported; launch with plain DDP.")
        if int(os.environ.get("WORLD_SIZE", self.size)) != self.size:
            raise TrainerError(
                f"{os.environ['WORLD_SIZE']} processes were launched, but they are not connected. "
                "Without GPUs, set ACCELERATE_USE_CPU=true."
            )
        self._check_device(device_type)
        if self.size > 1 and dist.group.WORLD not in _SIDE_CHANNELS:
            _SIDE_CHANNELS[dist.group.WORLD] = _open_side_channel(timeout)
        self.gpu_memory = min(self.gather(memory_of(self.device))) if is_gpu(self.device) else None
        """The bytes of the launch's smallest GPU."""

    def _check_device(self, asked: str | None) -> None:
        if asked not in (None, self.device.type):
            raise TrainerError(f"--device {asked} cannot be had: torch {torch.__version__} offers {self.device.type}.")
        if self.device.type != "cpu":
            check_device(self.device)
        elif asked is None and not parse_flag_from_env("ACCELERATE_USE_CPU") and (warning := unusable_gpu_warning()):
            self.warn(warning)

    @property
    def _channel(self) -> Any:
        return _SIDE_CHANNELS.get(dist.group.WORLD) if self.size > 1 else None

    def maximum(self, value: Tensor) -> Tensor:
        """Make a tensor on the device the largest of all processes' values. On a GPU, the host does not wait."""
        if self.size > 1:
            with explaining_lost_peers():
                dist.all_reduce(value, dist.ReduceOp.MAX)
        return value

    def gather(self, value: T) -> list[T]:
        """Return every process's value, in rank order, on every process."""
        if self._channel is None:
            return [value]
        values: list[Any] = [None] * self.size
        with explaining_lost_peers():
            dist.all_gather_object(values, value, group=self._channel)
        return values

    def share_out(self, title: str, batches: Sequence[range], work: Callable[[range], T]) -> list[T]:
        """Let the processes take the batches in turn, and return all the results, in order, on each."""
        own = batches[self.rank :: self.size]
        results = []
        with console.ProgressBar(title, len(own), "batch") as bar:
            for batch in own:
                results.append(work(batch))
                if self.is_main:
                    bar.advance()
        by_rank = self.gather(results)
        return [by_rank[index % self.size][index // self.size] for index in range(len(batches))]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work on the main process. All wait for it, and get its result or fail with it."""
        if self._channel is None:
            return work()
        try:
            outcome = _Outcome(work() if self.is_main else None)
        except Exception as error:
            failure = str(error) if isinstance(error, TrainerError) else f"Process 0 failed: {first_line(error)}"
            broadcast(_Outcome(failure=failure), self._channel)
            raise
        with explaining_lost_peers():
            outcome = broadcast(outcome, self._channel)
        if outcome.failure is not None:
            raise TrainerError(outcome.failure)
        return outcome.result

    def say(self, message: str) -> None:
        """Print a line once, not once for each process."""
        if self.is_main:
            console.say(message)

    def warn(self, message: str) -> None:
        """Print a warning once, not once for each process."""
        if self.is_main:
            console.warn(message)


def _connect(timeout: float, *, cpu: bool) -> Accelerator:
    group = InitProcessGroupKwargs(timeout=timedelta(seconds=timeout, microseconds=1))  # exactly 600 s means "not set"
    if (
        dist.is_available() and not dist.is_nccl_available()
    ):  # as under Windows, where accelerate would still ask for it
        group.backend = "gloo"
    try:
        return Accelerator(
            cpu=cpu,
            # The plugin is the one way to overrule the environment's accumulation; the loop does its own.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            kwargs_handlers=[group],
        )
    except (ValueError, RuntimeError) as error:
        raise TrainerError(f"The launch could not be set up: {first_line(error)}") from error


def _open_side_channel(timeout: float) -> Any:
    """Return a group for Python objects. It does not time out, so all can wait for slow work on one process."""
    try:
        # A group's timeout also holds for connecting it, so one that can give up goes first.
        dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        return dist.new_group(backend="gloo", timeout=_AS_GOOD_AS_NEVER)
    except RuntimeError as error:
        raise TrainerError(
            f"The processes could not connect over gloo: {first_line(error)}. On every machine, set "
            "GLOO_SOCKET_IFNAME to the network interface that reaches the others, such as eth0."
        ) from error


@atexit.register
def _close_side_channel() -> None:
    """Wait for the threads that carried the last message, which end only with their group's last reference.

    Such a thread needs Python to let go of the message. If Python is exiting by then, that aborts the process.
    """
    if _SIDE_CHANNELS and dist.group.WORLD in _SIDE_CHANNELS:
        dist.destroy_process_group(_SIDE_CHANNELS[dist.group.WORLD])
    _SIDE_CHANNELS.clear()


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    """Turn gloo's error about a broken connection into a message that says how to go on."""
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise TrainerError(
            "Another process has failed or did not answer within --timeout. The same command resumes the run."
        ) from error


def broadcast(value: T, group: Any) -> T:
    """Return the main process's value on every process.

    torch's own call pickles an object whole, and holds up to four copies of it. Here only the rest is pickled, and each
    tensor goes by itself, straight into its place.
    """
    is_main = dist.get_rank() == 0
    pickled = io.BytesIO()
    tensors: list[Tensor] = []
    if is_main:
        _LeavingTensorsOut(pickled, tensors).dump(value)
    header: list[Any] = [pickled, [(tensor.shape, tensor.dtype) for tensor in tensors]]
    dist.broadcast_object_list(header, group=group, src=0)
    pickled, forms = header
    if not is_main:
        tensors = [torch.empty(shape, dtype=dtype) for shape, dtype in forms]
    for tensor in tensors:
        dist.broadcast(tensor.contiguous().view(-1).view(torch.uint8), group=group, src=0)  # gloo lacks some types
    return value if is_main else _PuttingTensorsBack(io.BytesIO(pickled.getvalue()), tensors).load()


class _LeavingTensorsOut(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Tensor or not value.is_cpu or value.is_sparse or value.numel() < 2:
            return None
        self._tensors.append(value)
        return len(self._tensors) - 1


class _PuttingTensorsBack(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
