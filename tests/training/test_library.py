import copy
import itertools
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from ddpm_trainer import Hook, Trainer, TrainerError
from tests.helpers import Regression, assert_same_run, checkpoint, column, loader, names, pixels, rows


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(50), requires_grad=False)

    def forward(self, batch):
        return {"loss": (batch @ self.weight).square().mean(), "mean": batch.mean(), "picture": batch}


class Drawing(Regression):
    def sample(self, batch_size):
        self.body[1].running_mean += 1  # an observer that is careless with the model
        return torch.rand(batch_size, 3, 4, 6)


def test_the_loop_equals_a_plain_one_on_whole_batches(monkeypatch):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    data = torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))
    model, plain = Linear(), Linear()
    uneven = (part for batch in itertools.cycle(data) for part in batch.split([1, 4]))
    Trainer(model, uneven, out="run", optimizer=torch.optim.SGD([model.weight], 0.1), accumulate=2, steps=6).train()

    optimizer = torch.optim.SGD([plain.weight], 0.1)
    for batch, row in zip(data, rows("run"), strict=True):
        output = plain(batch)
        output["loss"].backward()
        norm = nn.utils.clip_grad_norm_(plain.weight, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected = [output["loss"].item(), output["mean"].item(), norm.item(), 0.1]
        assert [row[key] for key in ("loss", "mean", "grad_norm", "lr")] == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.weight, plain.weight)


def test_the_saved_average_equals_one_recomputed_from_recorded_weights():
    class Recording(Hook):
        def after_step(self, trainer):
            history.append(trainer.model.weight.detach().double())

    history = []
    options = {"steps": 30, "accumulate": 4, "lr": 0.05, "ema_decay": 0.8, "ema_power": 2}
    Trainer(Linear(), [torch.eye(3)], out="run", hooks=[Recording()], **options).train()
    average = history[0]
    for count, weight in enumerate(history, 1):
        average = weight.lerp(average, min(0.8, (1 - 1 / count) ** 3))
    ema = checkpoint("run")["ema"]
    assert set(ema) == {"initted", "step", "ema_model.weight"} and ema["step"] == 30
    torch.testing.assert_close(ema["ema_model.weight"], average.float())
    assert not torch.allclose(average, history[-1], atol=1e-3)


def test_the_average_of_a_bf16_model_is_fp32():
    Trainer(Linear().bfloat16(), [torch.eye(3).bfloat16()], out="run", steps=3, lr=0.1).train()
    assert checkpoint("run")["ema"]["ema_model.weight"].dtype == torch.float32


def test_validation_is_weighted_by_examples_and_uses_the_average():
    held_out = [torch.ones(1, 3), torch.zeros(3, 3)]
    Trainer(Linear(), [torch.eye(3)], out="run", validation=held_out, steps=40, save_every=20, lr=0.01).train()
    average, last = checkpoint("run")["ema"]["ema_model.weight"], rows("run")[-1]
    assert (last["val/loss"], last["val/mean"]) == pytest.approx((average.sum().item() ** 2 / 4, 0.25))
    assert [row["step"] for row in rows("run") if "val/loss" in row] == [20, 40]


def test_gradients_from_before_and_a_decayed_rate_do_not_leak_into_a_launch():
    def train(out, model, optimizer, steps):
        Trainer(model, [torch.eye(3)], out=out, optimizer=optimizer, lr_schedule="linear", steps=steps).train()

    for out, model in (("clean", Linear()), ("tried", Linear())):
        if out == "tried":
            model(torch.ones(1, 3))["loss"].backward()
        optimizer = torch.optim.SGD([model.weight], 0.1)
        for steps in (2, 4):
            train(out, model, optimizer, steps)
    assert_same_run("clean", "tried")
    assert column("tried", "lr") == [0.1, 0.05, 0.05, 0.025]


def test_a_new_rate_that_a_scheduler_would_undo_is_refused():
    def trainer(lr):
        model = Linear()
        optimizer = torch.optim.SGD([model.weight], lr)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return Trainer(model, [torch.eye(3)], out="run", optimizer=optimizer, scheduler=scheduler, steps=2)

    trainer(0.1).train()
    with pytest.raises(TrainerError, match="would undo a new rate"):
        trainer(0.2)


def test_hooks_are_called_in_order_and_can_pause():
    class Noting(Hook):
        def before_step(self, trainer):
            calls.append(("before", trainer.step, trainer.model.weight.grad is not None))

        def after_step(self, trainer):
            calls.append(("after", trainer.step))

        def on_milestone(self, trainer, number, checkpoint):
            with trainer.ema_weights():
                calls.append(("milestone", number, checkpoint.exists(), trainer.model.training))

        def on_log(self, trainer, row):
            calls.append(("log", row["step"]))
            trainer.pause()

    calls = []
    trainer = Trainer(Linear(), [torch.eye(3)], out="run", hooks=[Noting()], steps=2)
    assert not Path("run").exists()
    trainer.train()
    assert trainer.step == 1 and names("run", "*.pt") == ["model-last.pt"]
    trainer.train()
    first, second = [("before", 1, True), ("after", 1), ("log", 1)], [("before", 2, True), ("after", 2)]
    assert calls == [*first, *second, ("milestone", 1, True, False), ("log", 2)]


def test_watching_a_run_does_not_change_it():
    class Careless(Hook):
        def on_log(self, trainer, row):
            torch.rand(3)

    Trainer(Drawing(), loader(), out="blind", steps=9, num_samples=0).train()
    watching = {"validation": loader(5), "hooks": [Careless()], "sample_every": 2, "save_every": 3, "num_samples": 37}
    Trainer(Drawing(), loader(), out="watched", steps=9, save_minutes=1e-9, **watching).train()
    for key in ("model", "ema"):
        torch.testing.assert_close(checkpoint("blind")[key], checkpoint("watched")[key], atol=0, rtol=0)
    assert pixels("watched/sample-1.png").shape == (6 * 6 + 2, 7 * 8 + 2, 3)
    assert (pixels("watched/sample-1.png") == pixels("watched/sample-3.png")).all()  # the same noise


def test_own_optimizer_and_scheduler_resume_exactly():
    def train(out, **options):
        model = Regression()
        groups = [{"params": model.body.parameters(), "name": "body"}, {"params": model.head.parameters(), "lr": 0.02}]
        optimizer = torch.optim.RMSprop(groups, lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
        Trainer(model, loader(), out=out, optimizer=optimizer, scheduler=scheduler, steps=7, **options).train()

    train("whole")
    train("broken", stop_at_step=3)
    train("broken")
    assert_same_run("whole", "broken")
    assert column("whole", "lr/body") == [0.01, 0.01, 0.005, 0.005, 0.005, 0.0025, 0.0025]
    assert column("whole", "lr/1") == [2 * rate for rate in column("whole", "lr")]


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "prodigy", "dadapt-adam", "dadapt-adan"])
def test_cycles_freeze_groups_keep_the_optimizer_and_can_be_appended(optimizer):
    def train(out, phases, **options):
        model = Regression()
        groups = {"body": model.body.parameters(), "head": model.head.parameters()}
        Trainer(
            model, loader(), out=out, optimizer=optimizer, groups=groups, phases=phases, weight_decay=0.1, **options
        ).train()

    phases = [{"steps": 60}, {"steps": 4, "train": ["head"], "lr_schedule": "linear"}, {"epochs": 1}]
    train("whole", phases)
    train("broken", phases[:1])
    train("broken", phases, stop_at_step=62)
    train("broken", phases)
    assert_same_run("whole", "broken")

    first, second, third = (checkpoint(f"whole/model-{number}.pt") for number in (1, 2, 3))
    assert torch.equal(first["model"]["body.3.weight"], second["model"]["body.3.weight"])
    assert not torch.equal(first["model"]["head.weight"], second["model"]["head.weight"])
    assert not torch.equal(second["model"]["body.3.weight"], third["model"]["body.3.weight"])
    torch.testing.assert_close(first["opt"]["state"][0], second["opt"]["state"][0], atol=0, rtol=0)
    assert column("whole", "lr/body")[60:64] == [0] * 4
    if "d" in (group := first["opt"]["param_groups"][0]):
        assert 1e-6 < group["d"] <= second["opt"]["param_groups"][0]["d"]


def test_a_compiler_that_fails_costs_one_warning(capsys):
    def broken(*_):
        raise RuntimeError("no compiler here")

    class Compiling(Regression):
        def compile(self):
            super().compile(backend=broken)

    Trainer(Regression(), loader(), out="eager", steps=3).train()
    Trainer(Compiling(), loader(), out="fallen", steps=3, compile=True).train()
    assert capsys.readouterr().err.count("Compiling failed") == 1
    assert_same_run("eager", "fallen")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stpes": 3}, "Did you mean steps"),
        ({"steps": True}, "not a switch"),
        ({"steps": 3, "epochs": 1}, "only one of"),
        ({"batch_size": 7}, "batch_size is 7"),
        ({"group_lr": {"modle": 0.1}}, "Did you mean model"),
        ({"optimizer": torch.optim.Adam}, "has been built"),
        ({"validation": torch.utils.data.TensorDataset(torch.eye(4))}, "list of batches"),
        ({"hooks": [print]}, "subclass of Hook"),
        ({"validation": iter([])}, "loader or a list"),
        ({"phases": [{"lr": 1}]}, "either steps or epochs"),
        ({"optimizer": "dadapt-adan", "betas": (0.9, 0.9)}, "has three"),
    ],
)
def test_mistakes_are_named_before_any_work(options, message):
    with pytest.raises(TrainerError, match=message):
        Trainer(Regression(), loader(), out="run", **options)
    assert not Path("run").exists()


def test_adaptive_optimizers_refuse_unequal_rates_and_warn_of_tiny_ones(capsys):
    model = Regression()
    with pytest.raises(TrainerError, match="must be equal"):
        Trainer(
            model,
            loader(),
            out="run",
            optimizer="dadapt-adan",
            groups={"head": model.head.parameters()},
            group_lr="head=0.5",
        )
    Trainer(model, loader(), out="run", optimizer="prodigy", lr=1e-4, steps=1).train()
    assert "is tiny" in capsys.readouterr().err


def test_an_optimizer_for_another_model_and_an_unreduced_loss_are_refused():
    model = Regression()
    with pytest.raises(TrainerError, match="not the model's"):
        Trainer(copy.deepcopy(model), loader(), out="run", optimizer=torch.optim.SGD(model.parameters()), steps=1)
    with pytest.raises(TrainerError, match=re.escape("shape [4, 4]")):
        Trainer(nn.Linear(4, 4), loader(), out="run", steps=1).train()


def test_a_run_goes_on_in_another_memory_format():
    class Convolution(nn.Conv2d):
        def forward(self, batch):
            return super().forward(batch).square().mean()

    def trained(out, stop, layout):
        torch.manual_seed(0)
        model, images = Convolution(3, 4, 3).to(memory_format=layout), [torch.randn(2, 3, 5, 5)]
        Trainer(model, images, out=out, steps=6, lr=0.01, stop_at_step=stop).train()
        return model.weight

    trained("broken", 3, torch.contiguous_format)
    torch.testing.assert_close(trained("broken", 6, torch.channels_last), trained("whole", 6, torch.contiguous_format))


def test_a_batch_of_none_reaches_the_model():
    class Skipping(Regression):
        def forward(self, batch):
            return self.head.weight.sum() * 0 + 7 if batch is None else super().forward(batch)

    Trainer(Skipping(), itertools.repeat(None), out="run", steps=2).train()
    assert column("run", "loss") == [7, 7]
