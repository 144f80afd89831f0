"""What the parts of the trial share: the device, the folders, and ways to train and time a job."""

import gc
import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.common import ROOT, Row, run_of, trainer_for
from benchmarks.rehearsal import rehearsing
from benchmarks.synthetic import write_autoencoder, write_features, write_images, write_loss_network
from ddpm_trainer import Hook, Trainer
from ddpm_trainer.config.section import flag
from ddpm_trainer.training.capture import CHECKED_STEPS

_POLL_SECONDS = 0.002


class Clock(Hook):
    """The time of each row. A step waits for the device once, so a whole step lies between two rows."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        self.times.append(time.perf_counter())


@dataclass(frozen=True)
class Trial:
    """One run of the trial. The fields from `data` on are for the quality run and the race of recipes."""

    device: str
    out: Path
    work: Path
    data: Path | None = None
    image_size: int = 64
    minutes: float | None = None
    features: str = "dinov2"
    loss_network: str | None = None
    vae: str | None = None
    rivals: Sequence[str] = ()

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def settling_steps(self) -> int:
        return CHECKED_STEPS + (1 if self.is_rehearsal else 8)

    @property
    def timed_steps(self) -> int:
        return 3 if self.is_rehearsal else 30

    @property
    def images(self) -> Path:
        """Random images: on a GPU, enough for the usual batch and a mixture. One peer needs 100 to train on."""
        return write_images(self.work / "images", 120 if self.is_rehearsal else 1200, side=64)

    @property
    def photographs(self) -> Path | None:
        """The images to score on. Without --data, a rehearsal has random ones with a test split."""
        if self.data or not self.is_rehearsal:
            return self.data
        write_images(self.work / "photographs/train", 120, side=64)
        return write_images(self.work / "photographs/test", 12, side=64, seed=1).parent

    def with_stand_ins(self) -> "Trial":
        """Return a rehearsal with a model of random weights in the place of each that it was not given."""
        if not self.is_rehearsal:
            return self
        return replace(
            self,
            features=str(write_features(self.work / "dinov2")) if self.features == "dinov2" else self.features,
            loss_network=self.loss_network or str(write_loss_network(self.work / "resnet")),
            vae=self.vae or str(write_autoencoder(self.work / "vae")),
        )

    @property
    def processes(self) -> Any:
        """The way to start a process. A fork could not use CUDA, and a rehearsal saves the time of its imports."""
        context = multiprocessing.get_context("forkserver" if self.is_rehearsal else "spawn")
        if self.is_rehearsal:
            context.set_forkserver_preload(["benchmarks.gpu.parts"])
        return context

    @contextmanager
    def on_its_device(self) -> Iterator[None]:
        """Return the context of one part. On a GPU, it begins with none of the last one's memory."""
        if not self.is_rehearsal:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        with rehearsing() if self.is_rehearsal else nullcontext():
            yield

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self.work)

    def job(self, side: int, **flags: Any) -> dict[str, Any]:
        """Return the flags of the default job at that size, in a new run folder. A rehearsal's network is tiny."""
        places = {"data": str(self.images), "out": self.new_folder()}
        job = places | {"image_size": side, "steps": 10_000, "num_samples": 0}
        tiny = {"widths": "8,16", "patch_size": side // 8, "depth": 2, "batch_size": 2, "mixture_clusters": 2}
        return job | (tiny if self.is_rehearsal else {}) | flags


class Part(NamedTuple):
    name: str
    work: Callable[[Trial, float], Iterator[Row]]
    """A row with the key "skipped" or "failed" says why there."""
    weight: float = 1
    """Its share of the time, against the other parts'."""


@contextmanager
def keeping_output() -> Iterator[io.StringIO]:
    """Return a context that gathers all that is printed, and prints it in one piece at its end."""
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            yield output
    finally:
        print(output.getvalue(), flush=True)


def faults_of(trainer: Trainer, output: str) -> list[str]:
    """Return what a run has survived and a measurement cannot: skipped steps, or steps of another kind."""
    faults = [line for line in output.splitlines() if "without --capture" in line or "Compiling failed" in line]
    return faults + ["Some steps were not finite."] * bool(run_of(trainer).state.metadata.skipped)


def train(flags: Mapping[str, Any], hooks: Sequence[Hook] = ()) -> Trainer:
    """Train a job in this process. Any fault is an error here."""
    with keeping_output() as output:
        trainer = trainer_for(flags, hooks)
        trainer.train()
    if faults := faults_of(trainer, output.getvalue()):
        raise RuntimeError(faults[0])
    return trainer


def time_steps(trial: Trial, flags: Mapping[str, Any]) -> tuple[Trainer, float]:
    """Train a job in this process, and return the median seconds of a whole step, with its batch and its log."""
    clock = Clock()
    last = trial.settling_steps + trial.timed_steps + 1  # which saves, and so is not timed
    trainer = train({**flags, "stop_at_step": last}, [clock])
    times = clock.times[trial.settling_steps - 1 : -1]
    return trainer, statistics.median(later - earlier for earlier, later in pairwise(times))


def _as_argument(key: str, value: object) -> str:
    return flag(key if value else f"no_{key}") if isinstance(value, bool) else f"{flag(key)}={value}"


def time_command(trial: Trial, launcher: Sequence[str], flags: Mapping[str, Any]) -> float:
    """Run `train` in a process of its own, and return the seconds of a step, by watching its log grow."""
    first, last = trial.settling_steps, trial.settling_steps + 5 * trial.timed_steps
    arguments = [_as_argument(key, value) for key, value in {**flags, "stop_at_step": last + 1}.items()]
    command = [sys.executable, *launcher, "-m", "ddpm_trainer", "train", *arguments]
    log = Path(flags["out"], "metrics.jsonl")
    seen: dict[int, float] = {}
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        while process.poll() is None:
            seen.setdefault(log.read_bytes().count(b"\n") if log.exists() else 0, time.perf_counter())
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise RuntimeError(f"The command exited with {process.returncode}; see log.txt.")
    steps = [step for step in seen if first <= step <= last]
    return (seen[steps[-1]] - seen[steps[0]]) / (steps[-1] - steps[0])
