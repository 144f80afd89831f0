"""A whole step as a CUDA graph: one launch in place of several hundred.

A graph replays the kernels that it recorded, at the addresses that they had. Python does not run again, so all that
differs between steps must reach them through tensors that stay in place: the batch, the learning rates and the EMA's
weight. The first replays are checked against eager steps, and any doubt ends the use of the graph.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.core.devices import is_gpu
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.feeds import MicroBatch
from ddpm_trainer.training.metrics import StepTensors
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.state import TrainState
from ddpm_trainer.training.updaters import Updater, obstacle_to_masking

Step = Callable[[list[MicroBatch], Collection[str]], StepTensors]
"""Takes one step on these micro-batches and parameter groups."""

_WARM_UP_STEPS = 3  # in which cuDNN chooses its kernels, and the optimizer makes its state
CHECKED_STEPS = 2  # the second has another batch, seed and learning rate than were recorded

# A replay may be this far from an eager step: a share of the step's own size, plus a multiple of how far two eager
# steps are from each other. Kernels add in no fixed order, and Muon amplifies that.
_TOLERATED_SHARE = 0.01
_TOLERATED_SPREADS = 4


def captured_if_asked(step: Step, launch: LaunchOptions, replica: Replica, updater: Updater) -> Step:
    """Return the step as a graph if --capture is given and nothing is known to stand in its way."""
    if not launch.capture:
        return step
    if obstacle := _obstacle(launch, updater):
        updater.distributed.warn(f"The steps run eagerly, without --capture, since {obstacle}.")
        return step
    return CapturedStep(step, replica, updater)


def _obstacle(launch: LaunchOptions, updater: Updater) -> str | None:
    if not is_gpu(updater.distributed.device):
        return f"the device is {updater.distributed.device.type}"
    if updater.distributed.size > 1:
        return "there are several processes"
    if launch.accumulate > 1:
        return "a graph cannot seed dropout anew for each micro-batch of --accumulate"
    if launch.mixed_precision == "fp16":
        return "fp16 needs a scaler"
    if updater.hooks:
        return "a hook has before_step or after_step"
    return obstacle_to_masking(updater.state, updater.distributed)


class CudaGraph:
    """The kernels of one call of `work`, and the tensors that they leave their results in. `work` is also run."""

    def __init__(self, work: Callable[[], StepTensors]) -> None:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_STEPS - 1):
                    work()
                with _refusing_waits():  # one inside the capture would also fail, but can leave CUDA unusable
                    work()
        finally:
            torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        # A loader's thread may be pinning memory meanwhile.
        # If the capture fails as it ends, torch stays on the capture's stream, and the outer block leaves that.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, capture_error_mode="thread_local"),
        ):
            self.results = work()

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _refuse_a_stuck_generator(device: torch.device, doubt: str) -> None:
    """Raise if a failed capture has left the device unable to draw random numbers, as some releases of torch do."""
    try:
        torch.rand(1, device=device)  # each step seeds the generator anew
    except RuntimeError as error:
        raise TrainerError(f"The GPU cannot go on, since {doubt}. Run the same command with --no-capture.") from error


class CapturedStep:
    """Takes the place of an eager step. It records again for each set of parameter groups, as phases change them."""

    def __init__(self, eager: Step, replica: Replica, updater: Updater) -> None:
        self._eager = eager
        self._replica = replica
        self._state = updater.state
        self._distributed = updater.distributed
        self._recording: _Recording | None = None
        self._checks_left = 0
        self._has_given_up = False

    def __call__(self, micro_batches: list[MicroBatch], groups: Collection[str]) -> StepTensors:
        (micro_batch,) = micro_batches
        is_recorded = self._recording is not None and self._recording.groups == list(groups)
        if not self._has_given_up and (self._checks_left or not is_recorded):
            self._prepare(micro_batch, groups, record=not is_recorded)
        if self._recording is None or not self._recording.fits(micro_batch):  # as a loader's short last batch does not
            return self._eager(micro_batches, groups)
        return self._replay(micro_batch)

    def _replay(self, micro_batch: MicroBatch) -> StepTensors:
        assert self._recording
        self._replica.seed(micro_batch)  # a replay reads the generator's seed and offset as it begins
        return self._recording.replay(micro_batch)

    def _prepare(self, micro_batch: MicroBatch, groups: Collection[str], *, record: bool) -> None:
        """Record the step if need be, and check it. The run is left as it was."""
        before = _Snapshot(self._state)
        try:
            if record:
                self._recording = None  # which frees the last one's memory
                self._recording = _Recording(self._eager, micro_batch, groups)
                self._checks_left = CHECKED_STEPS
            doubt = self._check(micro_batch, groups, before)
        except TrainerError:
            raise
        except Exception as error:  # the eager step that follows raises it again, if the graph was not its cause
            doubt = f"recording or checking one failed ({first_line(error)})"
        before.restore()
        if doubt:
            self._recording = None
            self._has_given_up = True
            _refuse_a_stuck_generator(self._distributed.device, doubt)
            self._distributed.warn(f"The steps run eagerly, without --capture, since {doubt}.")
        elif not self._checks_left:
            self._distributed.say("The step runs as a CUDA graph, whose replays agree with eager steps.")

    def _check(self, micro_batch: MicroBatch, groups: Collection[str], before: "_Snapshot") -> str | None:
        """Take the step twice eagerly and once by replay. Return what is wrong with the replay, if anything."""
        assert self._recording
        if not self._recording.fits(micro_batch):
            return "the batches differ in their shapes or in more than their tensors"

        def changes_by(step: Callable[[], StepTensors]) -> dict[str, Tensor]:
            before.restore()
            scalars, grad_norm = step()
            numbers = {name: value.to("cpu", copy=True) for name, value in scalars.items()}
            return numbers | {"gradient norm": grad_norm.to("cpu", copy=True)} | before.changes()

        eager, again = (changes_by(lambda: self._eager([micro_batch], groups)) for _ in range(2))
        if not all(change.isfinite().all() for change in eager.values()):
            return None  # a skipped step shows nothing, so the next one is checked in its place
        replayed = changes_by(lambda: self._replay(micro_batch))
        for name, expected in eager.items():
            tolerance = _TOLERATED_SHARE * expected.norm() + _TOLERATED_SPREADS * (again[name] - expected).norm()
            if not (replayed[name] - expected).norm() <= tolerance:
                return f"a replay differs from an eager step in its {name}"
        self._checks_left -= 1
        return None


class _Recording:
    """A graph of one step, with the batch that it reads."""

    def __init__(self, step: Step, example: MicroBatch, groups: Collection[str]) -> None:
        self.groups = list(groups)
        self._form = _form_of(example)
        # It has no number, since the generators cannot be seeded while a graph is recorded.
        self._input = MicroBatch(tree_map_only(Tensor, Tensor.clone, example.batch), example.share, number=None)
        self._graph = CudaGraph(lambda: step([self._input], groups))

    def fits(self, micro_batch: MicroBatch) -> bool:
        return _form_of(micro_batch) == self._form

    def replay(self, micro_batch: MicroBatch) -> StepTensors:
        """Return the step's results, which the next replay overwrites."""
        for fixed, new in zip(tree_flatten(self._input.batch)[0], tree_flatten(micro_batch.batch)[0], strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(new)
        self._graph.replay()
        return self._graph.results


def _form_of(micro_batch: MicroBatch) -> Any:
    """Return all that a graph would freeze of a micro-batch. An object that may hide tensors is like no other."""

    def frozen(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.device
        return leaf if isinstance(leaf, str | int | float | None) else object()

    leaves, structure = tree_flatten(micro_batch.batch)
    return structure, [frozen(leaf) for leaf in leaves], micro_batch.share


class _Saved(NamedTuple):
    tensor: Tensor
    """Held so that its id is not given to another."""
    value: Tensor


class _Snapshot:
    """A copy, on the CPU, of all the tensors that a step changes."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        tensors = [tensor for kind in state.changing_tensors().values() for tensor in kind]
        self._saved = {id(tensor): _Saved(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors}

    def _value_of(self, tensor: Tensor) -> Tensor:
        """Return a tensor's saved value. The optimizer's state that has been made since then began as zeros."""
        saved = self._saved.get(id(tensor))
        return saved.value if saved else torch.zeros_like(tensor, device="cpu")

    @torch.no_grad()
    def restore(self) -> None:
        self._state.model.zero_grad()
        self._state.restore_buffers()
        for tensors in self._state.changing_tensors().values():
            for tensor in tensors:
                tensor.copy_(self._value_of(tensor))

    @torch.no_grad()
    def changes(self) -> dict[str, Tensor]:
        """Return how far each kind of tensor has moved, as one vector."""

        def change_of(tensor: Tensor) -> Tensor:
            now, then = tensor.cpu().float(), self._value_of(tensor).float()
            return torch.where(now == then, 0, now - then).flatten()  # a mask may hold infinities

        kinds = self._state.changing_tensors()
        return {
            kind: torch.cat([change_of(tensor) for tensor in tensors]) for kind, tensors in kinds.items() if tensors
        }
