import os
import signal

import pytest
import torch

from ddpm_trainer import Hook, Trainer, TrainerError
from tests.helpers import Faulty, Regression, assert_identical, assert_same_run, checkpoint, column, loader, names, rows


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_a_loss_that_is_not_finite_uses_up_its_step_and_changes_nothing(precision):
    options = {"steps": 12, "save_every": 1, "mixed_precision": precision, "lr_schedule": "linear", "lr": 0.012}
    Trainer(Faulty({10}), loader(), out="run", **options).train()
    before, after = checkpoint("run/model-9.pt"), checkpoint("run/model-10.pt")
    assert_identical(
        [before["model"], before["ema"], before["opt"]["state"]], [after["model"], after["ema"], after["opt"]["state"]]
    )
    assert rows("run")[9] == {"step": 10, "loss": None, "lr": pytest.approx(0.003), "grad_norm": None, "skipped": True}
    assert after["run"]["skipped"] == before["run"]["skipped"] + 1
    assert rows("run")[10]["loss"] > 0


def test_a_real_scaler_overflows_skips_and_resumes():
    def train(out, **options):
        loud = Faulty(range(99), factor=50.0)
        Trainer(loud, loader(), out=out, steps=16, mixed_precision="fp16", max_skips=2, **options).train()

    train("whole")
    train("broken", stop_at_step=3)
    assert checkpoint("broken/model-last.pt")["scaler"]["scale"] == 2**16 / 8
    train("broken")
    assert_same_run("whole", "broken")
    skipped = column("whole", "skipped")
    assert all(skipped[:5]) and not skipped[-1]
    assert checkpoint("whole")["scaler"]["scale"] == 2 ** (16 - skipped.count(True))
    assert checkpoint("whole")["ema"]["step"] == 16 - skipped.count(True)


def test_the_logged_norm_is_unscaled():
    for precision in ("no", "fp16"):
        quiet = Faulty(range(99), factor=0.01)
        Trainer(quiet, loader(), out=precision, steps=1, accumulate=2, mixed_precision=precision).train()
    assert column("fp16", "grad_norm") == pytest.approx(column("no", "grad_norm"), rel=0.02)
    assert column("fp16", "grad_norm") != column("no", "grad_norm")


def test_fp32_overrules_an_autocast_around_it():
    Trainer(Regression(), loader(), out="plain", steps=2).train()
    with torch.autocast("cpu", torch.bfloat16):  # as accelerate adds for the launcher's flag
        Trainer(Regression(), loader(), out="wrapped", steps=1, mixed_precision="no").train()
    assert column("wrapped", "loss")[0] == column("plain", "loss")[0]


def test_a_streak_stops_the_run_and_names_the_last_good_checkpoint():
    with pytest.raises(TrainerError, match=r"3 steps in a row, up to step 7.*run/model-1\.pt"):
        Trainer(Faulty(range(5, 99)), loader(), out="run", steps=50, save_every=4, max_skips=3).train()


def test_weights_that_are_not_finite_are_never_saved():
    class Poison(Hook):
        def after_step(self, trainer):
            if trainer.step == 4:
                trainer.model.head.bias.data.fill_(float("inf"))

    with pytest.raises(TrainerError, match=r"not finite at step 4.*model-1\.pt"):
        Trainer(Regression(), loader(), out="run", steps=6, save_every=2, keep=1, hooks=[Poison()]).train()
    assert names("run", "*.pt") == ["model-1.pt"]


def test_a_failing_preview_or_validation_costs_no_checkpoint(capsys):
    class Blind(Regression):
        def sample(self, batch_size):
            return torch.full((batch_size, 1, 4, 4), float("nan"))

    Trainer(Blind(), loader(), out="run", steps=4, save_every=2, validation=[torch.ones(2, 9)]).train()
    assert names("run", "*-*") == ["model-1.pt", "model-2.pt"]
    assert capsys.readouterr().err.count("failed, and the run goes on") == 4


def test_out_of_memory_names_the_flag():
    class Greedy(Regression):
        def forward(self, batch):
            return torch.empty(2**58)

    with pytest.raises(TrainerError, match="accumulate=2"):
        Trainer(Greedy(), loader(), out="run", steps=1).train()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_finishes_the_step_saves_and_gives_the_handlers_back(number):
    class Signalling(Hook):
        def before_step(self, trainer):
            if trainer.step == 3:
                os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        Trainer(Regression(), loader(), out="run", steps=9, hooks=[Signalling()]).train()
    assert stop.value.code == 128 + number and checkpoint("run/model-last.pt")["step"] == 3
    assert signal.getsignal(number) == handler
