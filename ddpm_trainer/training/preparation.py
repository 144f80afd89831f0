"""From a context, a model and its data to a run that is ready to train. Nothing here writes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.given import with_user_optimizer
from ddpm_trainer.config.launch import LaunchOptions, OutputOptions
from ddpm_trainer.config.layers import UNSET, Layer, Layers
from ddpm_trainer.config.lengths import ScheduleFacts, has_length, resolve_schedule
from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.devices import has_native_bf16
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.storage.checkpoints import to_plain
from ddpm_trainer.storage.lucidrains import drop_frozen
from ddpm_trainer.storage.resume import ResumePoint
from ddpm_trainer.storage.standing import STEERING_KEYS
from ddpm_trainer.training.calibration import seconds_to_spend, time_steps
from ddpm_trainer.training.callbacks.base import Callback
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.feeds import Feed, StreamFeed
from ddpm_trainer.training.loaders import feed_for
from ddpm_trainer.training.memory import accumulation_that_fits
from ddpm_trainer.training.optimizers import (
    UserOptimizer,
    build_optimizer,
    check_adaptive_rates,
    groups_of,
    name_groups,
)
from ddpm_trainer.training.run import Run, RunContext
from ddpm_trainer.training.state import TrainState

_OF_STEPS = (*STEERING_KEYS, *UpdateOptions.model_fields)
"""The settings that have no effect without a further step."""


@dataclass(frozen=True)
class Job:
    """All that a `Trainer` is given: by the builders of jobs/, for the command line and for a program alike."""

    context: RunContext
    model: nn.Module
    data: Iterable[Any] | Stream
    settings: Layer
    """Of the data and the model, to be stored with the run."""
    groups: Mapping[str, list[nn.Parameter]] = field(default_factory=dict)
    auxiliaries: Mapping[str, float] = field(default_factory=dict)
    """The groups that only help the rest to train, such as a critic's, each with its learning rate."""
    validation: Iterable[Any] | None = None
    callbacks: Sequence[Callback] = ()
    user_optimizer: UserOptimizer | None = None
    base_checkpoint: Path | None = None
    """A file that a new run cannot do without, to be copied into its folder."""
    images: Mapping[str, Tensor] = field(default_factory=dict)
    """What checkpoints are to remember of the images."""
    held_out: str | None = None
    """The fingerprint of the held-out images."""
    adapt: Callable[[int], None] = lambda step: None
    """Called on every process before each step. What it changes must be in the model's state, to be saved."""


def prepare_run(job: Job) -> Run:
    """Resolve the config, build the optimizer and the feed, and load the checkpoint that the launch starts from."""
    context = job.context
    if own := job.user_optimizer:
        options = with_user_optimizer(context.options, own.initial_rates, has_scheduler=own.scheduler is not None)
        context = replace(context, options=options)
    options, distributed, resume = context.options, context.distributed, context.start.resume
    context.refuse_given_changes()
    launch = options.section(LaunchOptions).resolved(
        str(distributed.accelerator.mixed_precision),
        has_bf16=has_native_bf16(distributed.device),
        is_new=isinstance(job.data, Stream) and resume is None,
        on_gpu=distributed.device.type != "cpu",
    )
    output, update = options.section(OutputOptions), _update_of(options, job.user_optimizer)
    if output.tensorboard:
        import_extra("tensorboard", "tensorboard")

    state = _build_state(job, update, launch)
    feed = _build_feed(job.data, context, launch)
    if resume is None and not options.is_given("accumulate"):
        launch = launch.but(accumulate=accumulation_that_fits(state, feed, distributed, launch))
        feed = feed.in_parts(launch.accumulate) if isinstance(feed, StreamFeed) else feed
    seconds_per_step = cache(partial(_seconds_per_step, context, state, feed, launch))
    facts = ScheduleFacts(
        batch_size=feed.batch_size,
        epoch_length=feed.epoch_length,
        group_names=list(state.groups),
        default_rate=update.usual_rate(),
        auxiliaries=job.auxiliaries,
        seconds_per_step=seconds_per_step,
    )
    seed = options.section(ScheduleOptions).seed
    config = RunConfig(job.settings, seed, resolve_schedule(options, facts), update, output, launch)

    changes = _check_against(resume, config, context, state) if resume else {}
    warnings = list(context.start.warnings)
    is_finished = resume is not None and resume.step == config.schedule.total_steps
    if resume and is_finished and (unused := [key for key in changes if key in _OF_STEPS]):
        warnings.append(f"No step is left to take, so the change of {', '.join(map(flag, unused))} is not applied.")
        as_trained = options.with_values_of(resume.settings.layer, unused)
        update = _update_of(as_trained, job.user_optimizer)
        config = replace(config, schedule=resolve_schedule(as_trained, facts), update=update)
        changes = _check_against(resume, config, context, state)
    if update.is_adaptive:
        warnings += check_adaptive_rates(update.optimizer, config.schedule)
    estimate = _estimate(context, config, seconds_per_step)

    if resume:
        _resume(state, resume, changes)
    elif distributed.is_main:
        to_plain(state.state_dict())  # better to learn now that something cannot be saved
    warnings += _note_held_out(state, job.held_out)
    lines = list(changes.values())
    return Run(context, config, state, feed, lines, warnings, estimate, job.images, job.base_checkpoint, job.adapt)


def _update_of(options: Layers, of_user: UserOptimizer | None) -> UpdateOptions:
    update = options.section(UpdateOptions)
    if of_user:
        return update.but(optimizer=None, betas=None, own_optimizer=of_user.name, own_scheduler=of_user.scheduler_name)
    return update.but(own_optimizer=None, own_scheduler=None).with_usual_betas()


def _build_state(job: Job, update: UpdateOptions, launch: LaunchOptions) -> TrainState:
    distributed = job.context.distributed
    model = job.model.to(distributed.device)
    scheduler = None
    if job.user_optimizer:
        optimizer, scheduler = job.user_optimizer.optimizer, job.user_optimizer.scheduler
        groups = groups_of(optimizer, model)
    else:
        groups = name_groups(model, job.groups)
        optimizer = build_optimizer(update, model, groups, job.auxiliaries, launch.mixed_precision)

    scaler = torch.amp.GradScaler(distributed.device.type, enabled=launch.mixed_precision == "fp16")
    if launch.mixed_precision == "fp16" and distributed.accelerator.scaler is not None:
        scaler = distributed.accelerator.scaler
    ema = PowerEma(model, update) if distributed.is_main else None
    return TrainState(model, groups, optimizer, scheduler, scaler, ema)


def _build_feed(data: Iterable[Any] | Stream, context: RunContext, launch: LaunchOptions) -> Feed:
    options, distributed = context.options, context.distributed
    asked = options.section(ScheduleOptions)
    if isinstance(data, Stream):
        assert asked.batch_size, "a stream comes with a recipe"
        is_default = options.height("batch_size") == UNSET
        batch_size = max(asked.batch_size, distributed.size * launch.accumulate) if is_default else asked.batch_size
        return StreamFeed(data, batch_size, distributed, launch.accumulate, asked.seed)

    feed = feed_for(data, distributed, launch.accumulate, asked.seed)
    given = options.merged_given.section(ScheduleOptions).batch_size
    if given and feed.batch_size not in (None, given):
        raise TrainerError(f"batch_size is {given}, but the loader's x processes x accumulate is {feed.batch_size}.")
    feed.batch_size = feed.batch_size or asked.batch_size
    return feed


def _seconds_per_step(context: RunContext, state: TrainState, feed: Feed, launch: LaunchOptions) -> float:
    """Return the time of a step: the resumed run's own mean, or else a timing."""
    resume = context.start.resume
    if resume and resume.seconds:
        return resume.seconds / resume.step
    seconds = seconds_to_spend(context.options.section(ScheduleOptions).minutes)
    context.distributed.say(f"Timing steps for {seconds:.0f} s on a copy of the model")
    return time_steps(state, feed, context.distributed, launch, seconds)


def _estimate(context: RunContext, config: RunConfig, seconds_per_step: Callable[[], float]) -> float | None:
    """Return the seconds that a new run will take, if its length is in minutes or nobody chose it."""
    nobody_chose = not has_length(context.options)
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
