"""A run in two stages: its context, which is known before the model is, and the whole run, ready to train."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor

from ddpm_trainer.config.defaults import LoopDefaults
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.run import JobSpec, RunConfig
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import explaining_denied_access
from ddpm_trainer.storage.resume import Start, find_start
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.training.feeds import Feed
from ddpm_trainer.training.state import TrainState


@dataclass(frozen=True)
class RunContext:
    """A run folder that has been looked into, with the processes and the settings of this launch.

    `Trainer` opens one from `out`. The command line opens its own, since it needs the stored settings to build the
    model, and then passes that as `out`.
    """

    folder: RunFolder
    distributed: Distributed
    start: Start
    request: Layers
    """The settings just as they were given, which decide where the launch starts."""
    options: Layers
    """Those settings over the stored run's, with whatever a base model or a user's optimizer adds."""
    job: JobSpec | None = None
    """The built-in model and data, to be stored with the run."""
    defaults: LoopDefaults = field(default_factory=LoopDefaults)
    base_checkpoint: Path | None = None
    """A file that a new run cannot do without, to be copied into its folder."""
    images: Mapping[str, Tensor] = field(default_factory=dict)
    """What checkpoints are to remember of the built-in data's images."""
    held_out: str | None = None
    """The fingerprint of that data's held-out images."""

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

    @property
    def folder(self) -> RunFolder:
        return self.context.folder

    @property
    def distributed(self) -> Distributed:
        return self.context.distributed

    @property
    def start(self) -> Start:
        return self.context.start
