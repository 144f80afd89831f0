"""A run in two stages: its context, which is known before the model is, and the whole run, ready to train."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import explaining_denied_access
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.resume import Start, find_start
from ddpm_trainer.training.feeds import Feed
from ddpm_trainer.training.state import TrainState


@dataclass(frozen=True)
class RunContext:
    """A run folder that has been looked into, with the processes and the settings of this launch."""

    folder: RunFolder
    distributed: Distributed
    start: Start
    request: Layers
    """The settings just as they were given, which decide where the launch starts."""
    options: Layers
    """Those settings over the stored run's, with their defaults and with what has been found so far."""

    @classmethod
    def open(cls, out: Path, request: Layers, accelerator: Accelerator | None = None) -> "RunContext":
        """Connect the processes, and find where the launch starts. Nothing is written."""
        launch = request.section(LaunchOptions)
        distributed = Distributed(launch.timeout, accelerator, launch.device)
        folder = RunFolder(out)
        with explaining_denied_access():
            start = distributed.on_main(lambda: find_start(folder, request))
        return cls(folder, distributed, start, request, request.over(start.stored))

    def reopened(self) -> "RunContext":
        """Return this context after another look into the folder, which has changed."""
        start = self.distributed.on_main(lambda: find_start(self.folder, self.request))
        return replace(self, start=start, options=self.options.over(start.stored))

    def with_found(self, facts: FlatSettings) -> "RunContext":
        return replace(self, options=self.options.with_found(facts))

    def refuse_given_changes(self) -> None:
        """Raise if the launch is given a setting that would make the stored run another one."""
        if self.start.resume:
            self.start.resume.settings.refuse_given_changes(self.options)


@dataclass(frozen=True)
class Run:
    """All that the loop and the callbacks work with."""

    context: RunContext
    config: RunConfig
    state: TrainState
    feed: Feed
    changes: list[str]
    """A line for each setting that differs from the resumed checkpoint's."""
    warnings: list[str]
    estimated_seconds: float | None
    """How long the whole run will take, if its steps have been timed."""
    images: Mapping[str, Tensor]
    base_checkpoint: Path | None
    adapt: Callable[[int], None]
    """`Job` describes these three."""

    @property
    def folder(self) -> RunFolder:
        return self.context.folder

    @property
    def distributed(self) -> Distributed:
        return self.context.distributed

    @property
    def start(self) -> Start:
        return self.context.start
