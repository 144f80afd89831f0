import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from ddpm_trainer import Trainer
from ddpm_trainer.cli.main import main
from ddpm_trainer.config.given import from_flags
from ddpm_trainer.jobs.train import job_for

ROOT = Path(__file__).parents[1]


def run(command):
    return main(shlex.split(command))


def succeed(command):
    assert run(command) == 0


def trainer_for(**flags):
    """The trainer that `ddpm-trainer train` would build from these flags."""
    return Trainer._of_job(job_for(from_flags(flags)))


def noise_picture(seed, size=(8, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def write_pictures(folder, count, first=0):
    for number in range(first, first + count):
        path = Path(folder) / ("odd" if number % 2 else "even") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise_picture(number).save(path)
    return Path(folder)


def pixels(path):
    with Image.open(path) as image:
        return np.array(image).astype(int)


def rows(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def column(out, name):
    return [row.get(name) for row in rows(out)]


def names(out, pattern="*"):
    return sorted(path.name for path in Path(out).glob(pattern) if not path.name.startswith("."))


def checkpoint(path):
    """A file, or a folder's highest milestone."""
    path = Path(path)
    if path.is_dir():
        path = max(path.glob("model-[0-9]*.pt"), key=lambda each: int(each.stem[6:]))
    return torch.load(path, weights_only=True)


def assert_identical(first, second):
    if isinstance(first, torch.Tensor):
        assert torch.equal(first, second)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_identical(first[key], second[key])
    elif isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_identical(*pair)
    else:
        assert first == second


def assert_same_run(first, second):
    ours, theirs = checkpoint(first), checkpoint(second)
    for key in ("step", "model", "ema", "opt", "scaler", "scheduler"):
        assert_identical(ours[key], theirs[key])
    assert rows(first) == rows(second)


class Regression(nn.Module):
    """A user's module, with all that makes resuming hard: dropout, running statistics and global noise."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 16))
        self.head = nn.Linear(16, 1)

    def forward(self, batch):
        error = self.head(self.body(batch + 0.1 * torch.randn_like(batch))) - batch.sum(1, keepdim=True)
        return {"loss": error.square().mean(), "absolute": error.abs().mean()}


class Faulty(Regression):
    """Multiplies the loss by `factor` on the given calls, counted from 1."""

    def __init__(self, calls, factor=float("nan")):
        super().__init__()
        self.bad_calls, self.factor, self.calls = calls, factor, 0

    def forward(self, batch):
        self.calls += self.training
        return super().forward(batch)["loss"] * (self.factor if self.calls in self.bad_calls else 1)


class Jittered(torch.utils.data.Dataset):
    """Augments with the global generator, as torchvision's transforms do."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + 0.1 * torch.rand(4)


def loader(batch_size=4, **options):
    return DataLoader(Jittered(), batch_size, shuffle=True, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(arguments, processes=1, options="", port=None, environment=None):
    """Start the real launcher, on loopback."""
    command = f"--num_processes {processes} --num_machines 1 --mixed_precision no --dynamo_backend no"
    if processes > 1:
        command += f" --multi_gpu --main_process_ip 127.0.0.1 --main_process_port {port or free_port()}"
    return subprocess.Popen(
        [sys.executable, "-m", "accelerate.commands.launch", *shlex.split(f"{command} {options} {arguments}")],
        env=os.environ | {"ACCELERATE_USE_CPU": "true"} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, succeeds=True):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def train_on_two_processes(runs):
    """Train runs with these flags in turn, under one launch, and return its output."""
    Path("runs.json").write_text(json.dumps(runs))
    return finish(launch("-m tests.launched runs.json", processes=2))


def wait_for_rows(process, out, count):
    log, deadline = Path(out) / "metrics.jsonl", time.monotonic() + 200
    while not log.exists() or log.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
