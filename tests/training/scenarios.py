"""Run under the launcher by test_launcher.py. Starting processes is slow, so each launch does several things."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.rehearsal import as_if_on_a_gpu
from ddpm_trainer import Hook, Trainer, TrainerError
from ddpm_trainer.training import loop
from tests.helpers import Faulty, Regression, loader

RANK = int(os.environ.get("RANK", 0))


class Noting(Regression):
    def forward(self, batch):
        notes.setdefault("examples", []).extend(batch[:, 0].tolist())
        notes.setdefault("noise", []).append(torch.rand(()).item())
        return super().forward(batch)


class InfiniteLoss(Faulty):
    def forward(self, batch):
        self.calls += 1
        return Regression.forward(self, batch)["loss"] + (math.inf if self.calls in self.bad_calls else 0)


class NotingWeights(Hook):
    def on_log(self, trainer, row):
        notes.setdefault("weights", []).append(trainer.model.head.weight.tolist())


class Slow(Regression):
    def sample(self, batch_size):
        time.sleep(13)
        return torch.zeros(batch_size, 1, 2, 2)


class Failing(Hook):
    def after_step(self, trainer):
        if RANK == 1 and trainer.step == 3:
            raise OSError("one machine's own trouble")


def several_things():
    numbered = torch.arange(12.0)[:, None].repeat(1, 4)
    Trainer(Noting(), DataLoader(numbered, 2, shuffle=True), out="sharded", epochs=1, timeout=10).train()
    for precision in ("no", "bf16", "fp16"):
        model = Faulty({9} if RANK == 1 else ())
        Trainer(model, loader(), out=precision, steps=10, mixed_precision=precision).train()
        notes[precision] = model.head.weight.tolist()
    with as_if_on_a_gpu():  # where the update is masked; only one process's loss is not finite, and no gradient is
        model = InfiniteLoss({3} if RANK == 1 else ())
        Trainer(model, loader(), out="masked", steps=4, optimizer="muon", hooks=[NotingWeights()]).train()
    notes["masked"] = model.head.weight.tolist()
    for out, stop in (("whole", 9), ("broken", 2), ("broken", 5), ("broken", 9)):
        model, phases = Regression(), [{"steps": 4}, {"steps": 5, "train": "head"}]
        options = {"groups": {"head": model.head.parameters()}, "phases": phases, "optimizer": "prodigy"}
        Trainer(model, loader(), out=out, accumulate=2, stop_at_step=stop, **options).train()
    Trainer(Slow(), loader(), out="slow", steps=3, sample_every=2, num_samples=1, stop_at_step=2).train()
    Path(f"notes-{RANK}.json").write_text(json.dumps(notes))
    Trainer(Regression(), loader(), out="failing", steps=10**6, hooks=[Failing()]).train()


def cycles(out="killed", kill_at=46):
    class Killing(Hook):
        def after_step(self, trainer):
            if trainer.step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    model, phases = Regression(), [{"steps": 40}, {"steps": 10, "train": "head"}]
    options = {"groups": {"head": model.head.parameters()}, "phases": phases, "optimizer": "prodigy", "save_every": 43}
    Trainer(model, loader(), out=out, hooks=[Killing()], threads=1, **options).train()


def diverging():
    def train(**options):
        Trainer(Regression(), loader(), out="run", steps=60, save_every=5, keep=1, **options).train()

    train(stop_at_step=22)
    try:
        train(lr=1e3)
    except TrainerError as error:
        Path(f"error-{RANK}.txt").write_text(str(error))
    train()


def endless_with_workers():
    Trainer(Regression(), loader(num_workers=1), out="run", steps=10**6).train()


def on_a_gpu():
    options = {"steps": 12, "accumulate": 2, "mixed_precision": "fp16", "deterministic": True}
    for out, stop in (("whole", 12), ("broken", 5), ("broken", 12)):
        trainer = Trainer(Regression(), loader(pin_memory=True), out=out, stop_at_step=stop, **options)
        trainer.train()
    print(trainer.accelerator.distributed_type.value, "over", torch.distributed.get_backend())


def without_waiting():
    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    train_step, loop.train_step = loop.train_step, strictly
    Trainer(Faulty({3}), loader(), out="run", steps=4, optimizer="muon").train()


notes = {}
if __name__ == "__main__":
    globals()[sys.argv[1]]()
