"""The callbacks that every run has, and their order."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ddpm_trainer.training.callbacks.base import Callback
from ddpm_trainer.training.callbacks.grids import SampleGrids, sample_in_batches
from ddpm_trainer.training.callbacks.loggers import Loggers
from ddpm_trainer.training.callbacks.progress import Progress
from ddpm_trainer.training.callbacks.report import Report
from ddpm_trainer.training.callbacks.validation import Validator


def with_standard_callbacks(
    given: Sequence[Callback], model: nn.Module, validation: Iterable[Any] | None
) -> list[Callback]:
    """Return the given callbacks among the standard ones: first those that measure and sample, then those that show."""
    callbacks: list[Callback] = [] if validation is None else [Validator(validation)]
    callbacks += given
    if hasattr(model, "sample") and not any(isinstance(callback, SampleGrids) for callback in given):
        callbacks.append(SampleGrids(partial(sample_in_batches, model)))
    return [*callbacks, Loggers(), Progress(), Report()]
