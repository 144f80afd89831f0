"""A diverging run never costs a healthy checkpoint, and the next launch goes back to it."""

from pathlib import Path

import pytest
import torch

from ddpm_trainer import Hook, Trainer, TrainerError
from tests.helpers import (
    Regression,
    assert_same_run,
    checkpoint,
    column,
    finish,
    launch,
    loader,
    names,
    rows,
    succeed,
)


class Scaled(Regression):
    """Multiplies the loss by a function of the step."""

    def __init__(self, factor_at):
        super().__init__()
        self.factor_at = factor_at

    def forward(self, batch):
        return super().forward(batch)["loss"] * self.factor_at(len(rows(self.out)) + 1)


class Pausing(Hook):
    def after_step(self, trainer):
        if trainer.step % 8 == 0:
            trainer.pause()


def train(out, factor_at=lambda step: 1, **options):
    model = Scaled(factor_at)
    model.out = out
    Trainer(model, loader(), out=out, **{"steps": 80, "save_every": 10, "keep": 1} | options).train()


def blowing_up(step):
    return 1.4 ** max(0, step - 20)


def test_a_high_rate_costs_no_milestone_and_a_lower_one_finishes_the_run(refused, capsys):
    command = "train --image-size 8 --threads 1 --batch-size 8 --steps 80 --save-every 5 --num-samples 0 --keep 2"
    succeed(f"{command} --out run --stop-at-step 40")
    healthy = {name: Path("run", name).read_bytes() for name in ("guide.pt", "model-7.pt", "model-8.pt")}
    assert "last healthy checkpoint, run/model-8.pt (step 40)" in refused(f"{command} --out run --lr 3")
    assert healthy == {name: Path("run", name).read_bytes() for name in healthy}

    succeed("sample run --count 1 --steps 2 --out drawn")
    assert "Using model-8.pt" in capsys.readouterr().err
    dead = set(names("run", "*.pt")) - set(healthy)
    succeed(f"{command} --out run --lr 1e-3")
    assert dead and set(names("run/set-aside/1")) == {*dead, "diverged.json", "metrics.jsonl"}
    assert names("run", "*.pt") == ["guide.pt", "model-15.pt", "model-16.pt"]
    assert column("run", "step") == list(range(1, 81)) and max(column("run", "loss")) < 0.2


@pytest.mark.parametrize("stops", [[36], [31, 32, 33, 60]])
def test_the_only_save_outlives_pauses_and_the_rate_that_failed_is_not_inherited(tiny, refused, stops):
    tiny("--out whole --steps 60")
    tiny("--out run --steps 60 --stop-at-step 30")
    for stop in stops[:-1]:
        succeed(f"train --out run --lr 1e9 --stop-at-step {stop}")
    assert "(step 30)" in refused(f"train --out run --lr 1e9 --stop-at-step {stops[-1]}")
    succeed("train --out run")
    assert_same_run("whole", "run")
    assert names("run", "*.pt") == names("whole", "*.pt")


def test_a_run_that_ends_dead_has_not_finished_and_starts_anew(tiny, refused, pictures):
    message = refused(f"train --recipe tiny --data {pictures} --num-samples 0 --out run --steps 8 --lr 1e9")
    assert "has diverged" in message and "starts anew" in message
    tiny("--out run --steps 8")
    tiny("--out whole --steps 8")
    assert_same_run("whole", "run")


def test_one_last_update_at_a_new_rate_does_not_displace_the_finished_run(tiny):
    tiny("--out run --steps 4 --keep 1")
    succeed("train --out run --steps 5 --lr 1e9")
    assert names("run", "model-*") == ["model-1.pt", "model-2.pt"]


@pytest.mark.parametrize("saving", [{"save_every": 3}, {"save_every": 80, "save_minutes": 1e-9}])
def test_a_slow_blow_up_goes_back_to_before_it(saving):
    with pytest.raises(TrainerError, match=r"has diverged.*--max-loss-rise 0.*last healthy") as error:
        train("run", blowing_up, **saving)
    step = int(str(error.value).split("(step ")[1].split(")")[0])
    assert 18 <= step <= 27
    train("run", **saving)
    assert rows("run/set-aside/1")[0]["step"] == step + 1
    assert len(rows("run")) == 80 and len(names("run", "*.pt")) == 1


def test_a_run_that_is_stopped_on_the_way_judges_as_the_unbroken_one():
    with pytest.raises(TrainerError) as whole:
        train("whole", blowing_up)
    with pytest.raises(TrainerError) as broken:
        for _ in range(80):
            train("broken", blowing_up, hooks=[Pausing()])
    assert str(whole.value).split("The next")[0] == str(broken.value).split("The next")[0]
    assert checkpoint("whole")["health"] == checkpoint("broken")["health"]


def test_a_loss_that_is_meant_to_rise_finishes(capsys):
    train("curriculum", lambda step: 30 if step > 40 else 1)
    assert names("curriculum", "*.pt") == ["model-3.pt", "model-8.pt"]
    assert capsys.readouterr().err.count("is kept for --resume") == 1

    train("overruled", blowing_up, max_loss_rise=0)
    train("phases", lambda step: 1e6 if step > 40 else 1, steps=None, phases=[{"steps": 40}, {"steps": 40}])
    train("spiky", lambda step: 1e9 if step % 10 == 1 < step else 1)
    train("negative", lambda step: -step)
    for out in ("overruled", "phases", "spiky", "negative"):
        assert names(out, "*.pt") == ["model-8.pt"]
    assert capsys.readouterr().err == ""


def test_without_hard_links_a_failed_save_still_leaves_the_run_where_it_was(monkeypatch):
    def fail(*_):
        raise OSError("not supported")

    train("whole", steps=9, save_every=9)
    train("run", steps=9, save_every=9, stop_at_step=3)
    with monkeypatch.context() as patch, pytest.raises(TrainerError, match="Cannot write"):
        patch.setattr(Path, "hardlink_to", fail)
        patch.setattr(torch, "save", fail)
        train("run", steps=9, save_every=9, stop_at_step=6)
    train("run", steps=9, save_every=9)
    assert rows("run/set-aside/1")[0]["step"] == 4
    assert_same_run("whole", "run")


def test_two_processes_stop_and_go_back_together():
    finish(launch("-m tests.training.scenarios diverging", processes=2))
    assert Path("error-0.txt").read_text() == Path("error-1.txt").read_text()
    assert "model-healthy.pt (step 22)" in Path("error-0.txt").read_text()
    assert len(rows("run")) == 60 and max(column("run", "loss")) < 100
    assert names("run", "*.pt") == ["model-12.pt"]
