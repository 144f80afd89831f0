"""What the benchmarks share. Every look into a trainer's private run is here."""

import argparse
import json
import os
import platform
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ddpm_trainer import Hook, Trainer
from ddpm_trainer.config.given import from_flags
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.process import set_up_for_training
from ddpm_trainer.jobs.train import job_for
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.run import Run

ROOT = Path(__file__).parents[1]
_SIGNIFICANT_DIGITS = 4

Row = dict[str, Any]
"""A line of a file of results: the facts and scores of one measurement."""


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help shows a docstring as it is laid out."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, each row as soon as it comes."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def read_rows(results: Path) -> list[Row]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def append_row(results: Path, row: Row) -> None:
    """Add a row to a file of results with its numbers rounded, and print it."""
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.{_SIGNIFICANT_DIGITS}g}"))
    with results.open("a") as file:
        print(json.dumps(rounded), file=file)
    print(json.dumps(rounded))


@contextmanager
def silenced() -> Iterator[None]:
    """Return a context that discards the standard output. Warnings and errors still show."""
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        yield


def now() -> float:
    """Return the time in seconds, once any GPU has done its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def machine_name(device: str) -> str:
    """Return the name of the GPU, or of the CPU with its vector instructions: a virtual machine hides its model."""
    if device == "cuda":
        return torch.cuda.get_device_name()
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", described.read_text()) if described.exists() else []
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def hide_gpus() -> None:
    """Keep this process and its children on the CPU. An Accelerator takes any GPU that it can see."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def as_in_training(device: str) -> AbstractContextManager[None]:
    """Return a context with the switches that hold during `Trainer.train`: the tuned allocator, or TF32 on a GPU."""
    return set_up_for_training(torch.device(device), threads=None, deterministic=False)


def trainer_for(flags: Mapping[str, Any], hooks: Iterable[Hook] = ()) -> Trainer:
    """Return the trainer that `ddpm-trainer train` builds from these flags. A flag that is None is left out."""
    return Trainer._of_job(job_for(from_flags(flags)), list(hooks))


def run_of(trainer: Trainer) -> Run:
    return trainer._run


def model_of(trainer: Trainer) -> DiffusionModel:
    assert isinstance(trainer.model, DiffusionModel)
    return trainer.model


def network_size(trainer: Trainer) -> int:
    """Return the number of parameters in the network."""
    return sum(parameter.numel() for parameter in model_of(trainer).network.parameters())


def batch_size_of(trainer: Trainer) -> int:
    batch_size = trainer._run.feed.batch_size
    assert batch_size, "the built-in data always has one"
    return batch_size


def first_batch(trainer: Trainer) -> Batch:
    return trainer._run.feed.peek()[0].batch


def seconds_in_steps(trainer: Trainer) -> float:
    """Return the time that the run has spent in steps, without its milestones."""
    return trainer._run.state.metadata.seconds
