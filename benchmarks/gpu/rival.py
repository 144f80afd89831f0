"""One rival of the race of recipes: it starts up, waits for its turn on the GPU, trains, and is scored."""

import faulthandler
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from benchmarks.common import Row, batch_size_of, model_of, network_size, seconds_in_steps
from benchmarks.gpu.quality import with_grid
from benchmarks.gpu.trial import Clock, Trial, faults_of, keeping_output, train
from benchmarks.photograph_scores import SAMPLES, score
from benchmarks.race.sets import to_bytes, to_floats
from ddpm_trainer import Trainer
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.given import from_flags
from ddpm_trainer.config.toml import read_config
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.process import set_up_for_sampling, using_threads
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.jobs.train import job_for
from ddpm_trainer.models.sampling import plan_samples, sample_all

_SAMPLES_IN_A_REHEARSAL = 8
_SHRINKING = 4  # of a rehearsal's sides
_NEVER = 10**9  # steps between milestones, which leaves only the last
_PATIENCE = 90  # seconds of a turn beyond its training, after which it is taken to hang


@dataclass(frozen=True)
class Rival:
    """A file for `--config`."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def settings(self) -> dict[str, Any]:
        return read_config(self.path)

    def flags(self, trial: Trial) -> dict[str, Any]:
        """Return the flags of its run, but for the length. A rehearsal shrinks the images and the network."""
        settings = self.settings
        places = {"config": str(self.path), "data": str(trial.photographs), "out": trial.new_folder()}
        flags: dict[str, Any] = {**places, "loss_network": trial.loss_network}
        flags |= {"image_size": settings.get("image_size", trial.image_size), "channels": 3}
        # The trial of a step for memory, grids and milestones would all lengthen the turn.
        flags |= {"accumulate": 1, "num_samples": 0, "save_every": _NEVER}
        flags |= {"vae": trial.vae} if "vae" in settings else {}
        if trial.is_rehearsal:
            flags |= {"image_size": flags["image_size"] // _SHRINKING, "batch_size": 2, "sample_steps": 2}
            if not settings.get("head_start"):  # whose weights fix its sizes
                flags |= {"widths": "16" if settings.get("network") == "transformer" else "8,16", "depth": 1}
        return flags


@dataclass(frozen=True)
class Track:
    """What the rivals of one race share."""

    minutes: float
    """Of training, for each."""
    lanes: int
    """The processes that are at work at once."""
    began: float
    """By `time.time`, which all processes read alike."""

    def now(self) -> float:
        return time.time() - self.began

    @contextmanager
    def turn(self, trial: Trial, limit: float) -> Iterator[None]:
        """Wait until no other rival has the GPU. After `limit` seconds the process dies, and so lets go of it."""
        with FileLock(trial.work / "turn.lock"):
            faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__ or 2)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()


def run_rival(trial: Trial, seconds: float, *, rival: Rival, track: Track) -> Iterator[Row]:
    """Yield a row of facts, and then one of scores for each way in which the rival samples."""
    with using_threads(max(1, usable_cores() // track.lanes)):
        started, flags, clock = track.now(), rival.flags(trial), Clock()
        reading = ReadingOptions(data=flags["data"], image_size=flags["image_size"], channels=3)
        training = DataReader(print).dataset(reading, UsageOptions()).training  # which leaves it decoded in the cache
        if rival.settings.get("compile"):  # a step of another run fills the compiler's caches
            train(rival.flags(trial) | {"steps": 1, "capture": False})
        # Building a job is work for the CPU, unless it encodes the images.
        with track.turn(trial, limit=seconds) if "vae" in rival.settings else nullcontext():
            job = job_for(from_flags(flags | {"minutes": track.minutes}))

        with track.turn(trial, limit=60 * track.minutes + _PATIENCE), keeping_output() as output:
            turn_began = track.now()
            trainer = Trainer._of_job(job, [clock])
            trainer.train()
            samples = _draw(trial, trainer, rival.name)
            times = {"started_at": started, "turn_began_at": turn_began, "turn_ended_at": track.now()}
        yield {"rival": rival.name, **_facts(trainer, clock), **times}

        for name, pixels in samples.items():
            row = {"rival": rival.name, "samples": name} | with_grid(trial, f"recipes-{name}", to_floats(pixels))
            try:
                yield row | score(pixels, Path(flags["data"]), trial.features, trial.work, trial.device)
            except (TrainerError, AssertionError) as error:  # no features on this machine, or no test split
                yield row | {"copies": float(Originals(training).are_copies(pixels).mean())}
                yield {"skipped": f"the distances of {name}: {error}"}
        if faults := faults_of(trainer, output.getvalue()):
            yield {"failed": faults[0]}


def _facts(trainer: Trainer, clock: Clock) -> Row:
    times = [later - earlier for earlier, later in pairwise(clock.times)]
    row = {"parameters": network_size(trainer), "steps": trainer.step, "seconds": seconds_in_steps(trainer)}
    # The median leaves out the first steps, which record a graph, and the last, which saves.
    return row | {"images_per_second": batch_size_of(trainer) / statistics.median(times) if times else None}


def _draw(trial: Trial, trainer: Trainer, name: str) -> dict[str, np.ndarray]:
    """Return the samples by a name. A guided model is drawn without guidance too, which shows the gain of each part."""
    model = model_of(trainer)
    ways = {name: model.spec.sampling}
    if model.spec.sampling.internal_guidance != 1:
        ways[f"{name}-at-1"] = model.spec.sampling.but(internal_guidance=1.0)
    count = _SAMPLES_IN_A_REHEARSAL if trial.is_rehearsal else SAMPLES
    with set_up_for_sampling(model.device, threads=None), trainer.ema_weights():
        requests = {key: plan_samples(model, count, 0, sampling, ConditionRequest()) for key, sampling in ways.items()}
        return {key: to_bytes(sample_all(model, request)) for key, request in requests.items()}
