"""From a context, a model and its data to a run that is ready to train. Nothing here writes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.config.launch import LaunchOptions, LaunchSpec, resolve_launch
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.lengths import ScheduleFacts, has_length, resolve_schedule
from ddpm_trainer.config.output import OutputOptions, resolve_output
from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.update import (
    OptimizerSpec,
    UpdateOptions,
    UpdateSpec,
    UserOptimizerSpec,
    resolve_update,
    update_with,
)
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.devices import is_ampere_or_later
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.storage.checkpoints import to_plain
from ddpm_trainer.storage.divergence import STEERING_KEYS
from ddpm_trainer.storage.lucidrains import drop_frozen
from ddpm_trainer.storage.resume import ResumePoint
from ddpm_trainer.training.batch_size import fit_batch_size
from ddpm_trainer.training.calibration import seconds_to_spend, time_steps
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.feeds import Feed, StreamFeed
from ddpm_trainer.training.loaders import feed_for
from ddpm_trainer.training.optimizers import build_optimizer, check_adaptive_rates, groups_of, name_groups
from ddpm_trainer.training.run import Run, RunContext
from ddpm_trainer.training.state import TrainState

_OF_STEPS = (*STEERING_KEYS, *UpdateOptions.model_fields)
"""The settings that have no effect without a further step."""


@dataclass(frozen=True)
class UserOptimizer:
    """An optimizer that the caller has built, and perhaps a scheduler for it."""

    spec: UserOptimizerSpec
    optimizer: Optimizer
    scheduler: LRScheduler | None


@dataclass(frozen=True)
class TrainingInputs:
    """What the caller has handed over to be trained."""

    model: nn.Module
    data: Iterable[Any] | Stream
    groups: Mapping[str, list[nn.Parameter]]
    user_optimizer: UserOptimizer | None


def prepare_run(context: RunContext, inputs: TrainingInputs) -> Run:
    """Resolve the config, build the optimizer and the feed, and load the checkpoint that the launch starts from."""
    options, defaults, distributed = context.options, context.defaults, context.distributed
    context.refuse_given_changes()
    launch = resolve_launch(
        options.section(LaunchOptions),
        str(distributed.accelerator.mixed_precision),
        has_bf16=is_ampere_or_later(distributed.device),
        is_new_job=context.job is not None and context.start.resume is None,
    )
    output = resolve_output(options.section(OutputOptions), defaults.num_samples)
    user_optimizer = inputs.user_optimizer.spec if inputs.user_optimizer else None
    update = resolve_update(options.section(UpdateOptions), defaults.optimizer, user_optimizer)
    asked = options.section(ScheduleOptions)
    if output.tensorboard:
        import_extra("tensorboard", "tensorboard")

    state = _build_state(inputs, context, update, launch)
    feed = _build_feed(inputs.data, state.model, context, launch)
    seconds_per_step = cache(partial(_seconds_per_step, context, state, feed, launch))
    facts = ScheduleFacts(
        batch_size=feed.batch_size,
        epoch_length=feed.epoch_length,
        group_names=list(state.groups),
        default_rate=update.optimizer.default_rate(defaults.rate_scale),
        auxiliaries=defaults.auxiliaries,
        default_steps=defaults.steps,
        seconds_per_step=seconds_per_step,
    )
    config = RunConfig(context.job, asked.seed, resolve_schedule(options, facts), update, output, launch)

    resume = context.start.resume
    changes = _check_against(resume, config, context, state) if resume else {}
    warnings = list(context.start.warnings)
    is_finished = resume is not None and resume.step == config.schedule.total_steps
    if resume and is_finished and (unused := [key for key in changes if key in _OF_STEPS]):
        warnings.append(f"No step is left to take, so the change of {', '.join(map(flag, unused))} is not applied.")
        config = _as_trained(config, options.with_values_of(resume.settings.layer, unused), facts)
        changes = _check_against(resume, config, context, state)
    if update.optimizer.is_adaptive:
        warnings += check_adaptive_rates(update.optimizer.name, config.schedule)
    estimated_seconds = _estimate(context, config, seconds_per_step)

    if resume:
        _resume(state, resume, changes)
    elif distributed.is_main:
        to_plain(state.state_dict())  # better to learn now that something cannot be saved
    warnings += _note_held_out(state, context.held_out)
    return Run(context, config, state, feed, list(changes.values()), warnings, estimated_seconds)


def _build_state(inputs: TrainingInputs, context: RunContext, update: UpdateSpec, launch: LaunchSpec) -> TrainState:
    distributed = context.distributed
    model = inputs.model.to(distributed.device)
    scheduler = None
    if inputs.user_optimizer:
        optimizer, scheduler = inputs.user_optimizer.optimizer, inputs.user_optimizer.scheduler
        groups = groups_of(optimizer, model)
    else:
        assert isinstance(update.optimizer, OptimizerSpec)
        groups = name_groups(model, inputs.groups)
        optimizer = build_optimizer(update.optimizer, model, groups, context.defaults.auxiliaries)

    scaler = torch.amp.GradScaler(distributed.device.type, enabled=launch.precision == "fp16")
    if launch.precision == "fp16" and distributed.accelerator.scaler is not None:
        scaler = distributed.accelerator.scaler
    ema = PowerEma(model, update.ema) if distributed.is_main else None
    return TrainState(model, groups, optimizer, scheduler, scaler, ema)


def _build_feed(data: Iterable[Any] | Stream, model: nn.Module, context: RunContext, launch: LaunchSpec) -> Feed:
    asked = context.options.section(ScheduleOptions)
    if isinstance(data, Stream):
        batch_size = asked.batch_size or context.defaults.batch_size
        assert batch_size, "a stream comes with a default"
        if not asked.batch_size:
            batch_size = fit_batch_size(batch_size, model, data, context.distributed, launch)
        return StreamFeed(data, batch_size, context.distributed, launch.accumulate, asked.seed)

    feed = feed_for(data, context.distributed, launch.accumulate, asked.seed)
    given = context.options.merged_given.section(ScheduleOptions).batch_size
    if given and feed.batch_size not in (None, given):
        raise TrainerError(f"batch_size is {given}, but the loader's x processes x accumulate is {feed.batch_size}.")
    feed.batch_size = feed.batch_size or asked.batch_size
    return feed


def _seconds_per_step(context: RunContext, state: TrainState, feed: Feed, launch: LaunchSpec) -> float:
    """Return the time of a step: the resumed run's own mean, or else a timing."""
    resume = context.start.resume
    if resume and resume.seconds:
        return resume.seconds / resume.step
    seconds = seconds_to_spend(context.options.section(ScheduleOptions).minutes)
    context.distributed.say(f"Timing steps for {seconds:.0f} s on a copy of the model")
    return time_steps(state, feed, context.distributed, launch, seconds)


def _estimate(context: RunContext, config: RunConfig, seconds_per_step: Callable[[], float]) -> float | None:
    """Return the seconds that a new run will take, if its length is in minutes or nobody chose it."""
    nobody_chose = not has_length(context.options) and context.defaults.steps is None
    in_minutes = context.options.section(ScheduleOptions).minutes is not None
    is_at_step_0 = context.start.resume is None or context.start.resume.step == 0
    if is_at_step_0 and (nobody_chose or in_minutes):
        return seconds_per_step() * config.schedule.total_steps
    return None


def _check_against(resume: ResumePoint, config: RunConfig, context: RunContext, state: TrainState) -> dict[str, str]:
    """Refuse a config with which the checkpoint cannot go on, and return a line for each allowed change, by key."""
    resume.settings.refuse_resolved_changes(config, context.options.sections)
    changes = resume.settings.describe_changes(config, context.options.sections)
    if state.scheduler and changes.keys() & {"lr", "group_lr"}:
        raise TrainerError(f"Your scheduler's state in {resume.path} would undo a new rate. Choose another out.")
    if resume.step > config.schedule.total_steps:
        raise TrainerError(
            f"{resume.path} is at step {resume.step}, past this length of {config.schedule.total_steps}. "
            "Give a longer one, go back with --resume N, or choose another --out."
        )
    return changes


def _as_trained(config: RunConfig, options: Layers, facts: ScheduleFacts) -> RunConfig:
    """Return a finished run's config, resolved again from the options that its steps were really taken with."""
    update = update_with(config.update.optimizer, options.section(UpdateOptions))
    return replace(config, schedule=resolve_schedule(options, facts), update=update)


def _note_held_out(state: TrainState, fingerprint: str | None) -> list[str]:
    """Remember which images are held out. If they are others than before, rank afresh, and return a line on that."""
    metadata = state.metadata
    before, metadata.held_out = metadata.held_out, fingerprint
    if not before or before == fingerprint:
        return []
    metadata.best, metadata.held_out_since = {}, state.step
    return [f"The held-out images have changed, so the best milestone is chosen afresh from step {state.step} on."]


def _resume(state: TrainState, resume: ResumePoint, changes: Mapping[str, str]) -> None:
    checkpoint = resume.take_checkpoint()
    if resume.settings.is_foreign:
        drop_frozen(checkpoint, state.model, optimized=sum(map(len, state.groups.values())))
    state.load(checkpoint, resume.path)

    if changes.keys() & STEERING_KEYS:
        state.health = replace(state.health, changed_after=resume.step)
    metadata = state.metadata
    metadata.changes += changes.values()
    metadata.origin = resume.origin or metadata.origin
    if resume.imported:
        metadata.begin_in_new_folder()
