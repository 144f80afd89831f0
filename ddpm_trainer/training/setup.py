"""Turning a model, its data and layers of settings into everything that a launch needs. Nothing here writes."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddpm_trainer.config.schedule import LENGTHS, resolve_plan
from ddpm_trainer.config.section import Layers, Section, Values
from ddpm_trainer.config.training import SECTIONS, LaunchSettings, OutputSettings, PlanSettings, UpdateSettings
from ddpm_trainer.core.allocator import keep_freed_memory
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.console import duration
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.storage.resume import Start, describe_changes, refuse_fixed_changes
from ddpm_trainer.training import calibration, optimizers
from ddpm_trainer.training.feeds import Feed, StreamFeed
from ddpm_trainer.training.loaders import feed_for
from ddpm_trainer.training.optimizers import Groups
from ddpm_trainer.training.replica import explaining_memory_errors
from ddpm_trainer.training.schedule import Plan


@dataclass
class Request:
    """What the caller asks for, before it meets the stored run."""

    given: list[Values]
    """Checked layers, lowest first."""
    sections: tuple[type[Section], ...] = SECTIONS
    extra_settings: Values = field(default_factory=dict)
    """The resolved settings of the model and the data, which are stored beside the loop's own."""
    defaults: Values = field(default_factory=dict)
    """Under every layer, the stored run included."""
    base_checkpoint: Path | None = None
    """A file that a new run cannot do without, to be copied into its folder."""
    rate_scale: float = 1.0
    """Multiplies an optimizer's default rate."""
    guide_share: float = 0.0
    """The last milestone within this share of the run, or else the first, outlives --keep. 0 is none."""

    def over(self, stored: Values) -> Layers:
        return Layers(self.sections, stored, *self.given)


@dataclass
class Parts:
    """The caller's objects."""

    model: nn.Module
    data: Iterable[Any] | Stream
    optimizer: Optimizer | None = None
    scheduler: LRScheduler | None = None
    groups: Mapping[str, Iterable[nn.Parameter]] | None = None
    validation: Iterable[Any] | None = None
    scorer: Callable[[], dict[str, float]] | None = None
    """Further measures of the averaged model, for each milestone's row."""


class Setup:
    def __init__(self, parts: Parts, request: Request, start: Start, distributed: Distributed) -> None:
        layers = request.over(start.stored)
        refuse_fixed_changes(start, layers.given, request.sections, complete=False)
        self.launch, self.output = layers.resolve(LaunchSettings), layers.resolve(OutputSettings, **request.defaults)
        self.precision = self.launch.mixed_precision or str(distributed.accelerator.mixed_precision)
        self.guide_share = request.guide_share
        self._prepare_machine(distributed)
        parts.model.to(distributed.device)

        self.update = _update_settings(parts, layers, request)
        self.groups: Groups = (
            optimizers.groups_of(parts.optimizer, parts.model)
            if parts.optimizer
            else optimizers.name_groups(parts.model, parts.groups)
        )
        self.optimizer = parts.optimizer or optimizers.build_optimizer(self.update, parts.model, self.groups)

        name = self.update.optimizer or "adamw"
        rate = optimizers.DEFAULT_RATES[name] * (1 if name in optimizers.ADAPTIVE else request.rate_scale)
        asked = layers.resolve(PlanSettings, lr=rate, **request.defaults)
        self.feed = _feed(parts.data, layers, asked, distributed, self.launch.accumulate)
        asked = asked.model_copy(update={"batch_size": self.feed.batch_size})

        @cache
        def seconds_per_step() -> float:
            if start.checkpoint and start.checkpoint["run"]["seconds"]:
                return start.checkpoint["run"]["seconds"] / start.checkpoint["step"]
            seconds = calibration.seconds_to_spend(asked.minutes)
            distributed.say(f"Timing steps for {seconds:.0f} s on a copy of the model")
            with explaining_memory_errors(self.launch.accumulate):
                return calibration.seconds_per_step(
                    parts.model, self.optimizer, self.groups, self.feed.peek(), distributed, self.precision, seconds
                )

        self.plan: Plan
        self.plan, planned = resolve_plan(layers, asked, self.feed.epoch_length, list(self.groups), seconds_per_step)
        self.settings = (
            request.extra_settings | self.output.stored() | planned | self.update.stored() | self.launch.stored()
        )
        refuse_fixed_changes(start, self.settings, request.sections, complete=True)
        self.changes = describe_changes(start, self.settings, request.sections)

        if parts.scheduler and self.changes.keys() & {"lr", "group_lr"}:
            raise TrainerError(f"Your scheduler's state in {start.path} would undo a new rate. Choose another out.")

        done = start.checkpoint["step"] if start.checkpoint else 0
        if done > self.plan.total:
            raise TrainerError(
                f"{start.path} is at step {done}, past this length of {self.plan.total}. "
                "Give a longer one, go back with --resume N, or choose another --out."
            )
        self.warning = optimizers.check_adaptive_rates(name, self.plan) if name in optimizers.ADAPTIVE else None
        unasked = layers.height(*LENGTHS) < 0 and "steps" not in request.defaults
        timed = not done and (unasked or asked.minutes is not None)
        self.estimate = f", about {duration(seconds_per_step() * self.plan.total)}" if timed else ""

    def _prepare_machine(self, distributed: Distributed) -> None:
        if self.precision not in ("no", "bf16", "fp16"):
            raise TrainerError(f"Mixed precision {self.precision} is not supported; there are bf16 and fp16.")
        if self.output.tensorboard:
            import_extra("tensorboard", "tensorboard")
        distributed.use_threads(self.launch.threads)
        if distributed.device.type == "cpu":
            keep_freed_memory()
        if distributed.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, which convolutions use already
            torch.backends.cudnn.benchmark = not self.launch.deterministic
        if self.launch.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

    def describe(self, distributed: Distributed) -> list[str]:
        count = sum(parameter.numel() for group in self.groups.values() for parameter in group)
        first, batch = self.plan.phases[0], self.feed.batch_size
        optimizer = self.update.own_optimizer or self.update.optimizer
        schedule = self.update.own_scheduler or f"{first.schedule} after {first.warmup_steps} warm-up steps"
        phases = f" in {len(self.plan.phases)} phases" if len(self.plan.phases) > 1 else ""
        threads = f", {torch.get_num_threads()} thread(s) each" if distributed.device.type == "cpu" else ""
        return [
            f"Plan: {self.plan.total} steps{phases}{f' of {batch} examples' if batch else ''}{self.estimate}; "
            f"a milestone every {self.plan.save_every}",
            f"Update: {count:,} parameters; {optimizer} at {next(iter(first.peak_rates.values())):g}, {schedule}",
            f"Layout: {distributed.size} process(es) on {distributed.device.type} x "
            f"{self.launch.accumulate} micro-batch(es){threads}; precision {'fp32' if self.precision == 'no' else self.precision}",
        ]


def own_settings(parts: Parts, settings: Values) -> Values:
    """The settings that a user's optimizer and scheduler amount to."""
    if parts.scheduler and (parts.optimizer is None or parts.scheduler.optimizer is not parts.optimizer):
        raise TrainerError("Pass the optimizer that the scheduler was made for, too.")
    if isinstance(parts.scheduler, ReduceLROnPlateau):
        raise TrainerError(
            "The scheduler is stepped after every update, with no metric, so it cannot wait for a plateau."
        )
    if parts.optimizer is None:
        return {}
    theirs = ["betas", "weight_decay"]
    theirs += ["lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs"] if parts.scheduler else []
    for key in [key for key in theirs if key in settings] + (["groups"] if parts.groups else []):
        raise TrainerError(f"{key} would be ignored: with your own optimizer or scheduler, set it there.")
    names = optimizers.groups_of(parts.optimizer, parts.model)
    peaks = (float(group.setdefault("initial_lr", group["lr"])) for group in parts.optimizer.param_groups)
    rates = dict(zip(names, peaks, strict=True))
    values: Values = {"lr_schedule": "constant"} | ({} if "warmup_epochs" in settings else {"warmup_steps": 0})
    if "lr" not in settings:
        values |= {"lr": next(iter(rates.values())) or 1.0} | ({"group_lr": rates} if len(rates) > 1 else {})
    return values


def _update_settings(parts: Parts, layers: Layers, request: Request) -> UpdateSettings:
    settings = layers.resolve(UpdateSettings, **{"optimizer": "adamw"} | request.defaults)
    own = {
        "own_optimizer": type(parts.optimizer).__name__ if parts.optimizer else None,
        "own_scheduler": type(parts.scheduler).__name__ if parts.scheduler else None,
    }
    if parts.optimizer:
        return settings.model_copy(update=own | {"optimizer": None, "betas": None})
    betas = settings.betas or optimizers.DEFAULT_BETAS.get(str(settings.optimizer))
    return settings.model_copy(update=own | {"betas": betas})


def _feed(data: Any, layers: Layers, asked: PlanSettings, distributed: Distributed, accumulate: int) -> Feed:
    if isinstance(data, Stream):
        assert asked.batch_size, "a stream comes with a default"
        return StreamFeed(data, distributed, asked.batch_size, accumulate, asked.seed)
    feed = feed_for(data, distributed, accumulate, asked.seed)
    if "batch_size" in layers.given and feed.batch_size not in (None, asked.batch_size):
        raise TrainerError(
            f"batch_size is {asked.batch_size}, but the loader's x processes x accumulate is {feed.batch_size}."
        )
    feed.batch_size = feed.batch_size or asked.batch_size
    return feed
