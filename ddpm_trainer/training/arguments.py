"""What a program hands to `Trainer`, and how a model or a data set that knows more can add to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ddpm_trainer.config.given import from_keywords
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.run import RunContext

OpenContext = Callable[[Layers], RunContext]
"""All the settings of a launch -> its context, in the folder and on the processes that the program has chosen."""


@dataclass(frozen=True)
class Arguments:
    """`Trainer` describes the fields."""

    model: nn.Module
    data: Any
    groups: Mapping[str, Iterable[nn.Parameter]]
    validation: Iterable[Any] | None
    watchers: list[Any]
    """Hooks and callbacks."""
    has_own_optimizer: bool


@runtime_checkable
class BringsSettings(Protocol):
    """A `Diffusion` or an `Images`. It has settings to store with the run, and callbacks and held-out data to add."""

    def _open_run(
        self, given: Arguments, keywords: Mapping[str, Any], open_context: OpenContext
    ) -> tuple[RunContext, Arguments]: ...


def open_run(given: Arguments, keywords: Mapping[str, Any], open_context: OpenContext) -> tuple[RunContext, Arguments]:
    """Return the context of a program's launch, and its arguments in the form that the loop takes."""
    for part in (given.model, given.data):
        if isinstance(part, BringsSettings):
            return part._open_run(given, keywords, open_context)
    context = open_context(from_keywords(keywords))
    if isinstance(given.data, Tensor | Dataset) and not isinstance(given.data, IterableDataset):
        return context, replace(given, data=_shuffling_loader(given.data, context))
    return context, given


def _shuffling_loader(dataset: Any, context: RunContext) -> DataLoader[Any]:
    """Return a loader whose batches, over all processes and micro-batches, make up `batch_size`."""
    batch_size = context.options.section(ScheduleOptions).batch_size
    if batch_size is None:
        raise TrainerError("The data must yield batches. Give batch_size, or wrap the dataset in a DataLoader.")
    parts = context.distributed.size * context.options.section(LaunchOptions).accumulate
    if batch_size % parts:
        raise TrainerError(f"batch_size must be a multiple of processes x accumulate, which is {parts}.")
    if not len(dataset):
        raise TrainerError("The dataset is empty.")
    return DataLoader(dataset, batch_size // parts, shuffle=True)
