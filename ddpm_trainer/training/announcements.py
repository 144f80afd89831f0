"""What a launch says before its first step and after its last."""

import shlex
import signal
from pathlib import Path

import torch

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.console import duration, say, warn
from ddpm_trainer.core.devices import is_ampere_or_later
from ddpm_trainer.training.run import Run


def announce_start(run: Run) -> None:
    """Print the plan, any warnings, and where the launch begins."""
    say(_plan_line(run))
    say(_update_line(run))
    say(_layout_line(run))
    for warning in run.warnings:
        warn(warning)
    resume = run.start.resume
    say(f"Resuming from {resume.path} at step {resume.step}" if resume else f"New run in {run.folder.path}")
    for change in run.changes:
        say(change[0].upper() + change[1:])
    if run.state.step == run.config.schedule.total_steps and not run.config.launch.dry_run:
        say("The run has reached its length. To train further, give a longer one.")


def announce_end(run: Run, signal_number: int) -> None:
    """Print that the run has finished, or how to go on with it."""
    step, total, metadata = run.state.step, run.config.schedule.total_steps, run.state.metadata
    skipped = f", {metadata.skipped} skipped as not finite" if metadata.skipped else ""
    if step >= total:
        say(f"Finished: {step} steps in {duration(metadata.seconds)}{skipped}. {_what_next(run)}")
        return
    cause = f"Stopped by {signal.Signals(signal_number).name}" if signal_number else "Paused"
    unless = " without --stop-at-step" if step >= run.config.last_step else ""
    left = f", with about {duration((total - step) * metadata.seconds / step)} left" if step else ""
    report = f" See {_quoted(run.folder.report)}." if run.folder.report.exists() else ""
    say(
        f"{cause} and saved at step {step} of {total}{skipped}{left}.{report} "
        f"To continue, run the same command{unless}."
    )


def _what_next(run: Run) -> str:
    """Return a sentence that names the report, and the command that samples from the run if there is one."""
    see = f"See {_quoted(run.folder.report)}"
    model = ModelSpec(run.config.job)
    if model.kind == "module":
        return f"{see}, or run: ddpm-trainer info {_quoted(run.folder.path)}"
    needs = {"text-to-image": " --prompt TEXT", "image-to-image": " --input PATH"}.get(model.conditioning.task, "")
    if name := model.own_network:
        typed = run.context.request.section(NetworkOptions).network_file  # a program names no file
        needs += f" --network {shlex.quote(typed or f'FILE.py:{name}')}"
    return f"{see}. Next: ddpm-trainer sample {_quoted(run.folder.path)}{needs} --out drawn"


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _plan_line(run: Run) -> str:
    schedule = run.config.schedule
    phases = f" in {len(schedule.phases)} phases" if len(schedule.phases) > 1 else ""
    examples = f" of {run.feed.batch_size} examples" if run.feed.batch_size else ""
    time = "" if run.estimated_seconds is None else f", about {duration(run.estimated_seconds)}"
    return f"Plan: {schedule.total_steps} steps{phases}{examples}{time}; a milestone every {schedule.save_every}"


def _update_line(run: Run) -> str:
    count = sum(parameter.numel() for group in run.state.groups.values() for parameter in group)
    update, first_phase = run.config.update, run.config.schedule.phases[0]
    rate = next(iter(first_phase.peak_rates.values()))
    curve = update.own_scheduler or f"{first_phase.lr_schedule} after {first_phase.warmup_steps} warm-up steps"
    return f"Update: {count:,} parameters; {update.own_optimizer or update.optimizer} at {rate:g}, {curve}"


def _layout_line(run: Run) -> str:
    launch, device = run.config.launch, run.distributed.device.type
    threads = f", {torch.get_num_threads()} thread(s) each" if device == "cpu" else ""
    precision: str = "fp32" if launch.mixed_precision == "no" else launch.mixed_precision
    if launch.mixed_precision == "no" and is_ampere_or_later(run.distributed.device):
        precision += " with TF32 products"
    return (
        f"Layout: {run.distributed.size} process(es) on {device} x {launch.accumulate} micro-batch(es){threads}; "
        f"precision {precision}"
    )
