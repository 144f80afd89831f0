"""The code for a GPU, run on the CPU: masked updates, prefetching and graphs."""

import random

import pytest
import torch
from torch import nn

from benchmarks.rehearsal import Tape, as_if_on_a_gpu
from benchmarks.synthetic import write_loss_network
from ddpm_trainer import Hook, Trainer
from ddpm_trainer.data.stream import TrainingStream
from ddpm_trainer.training.updaters import MaskedUpdater
from tests.helpers import Faulty, Regression, assert_identical, assert_same_run, checkpoint, column, loader, rows

CAPTURED = "The step runs as a CUDA graph"


@pytest.fixture
def gpu():
    with as_if_on_a_gpu():
        yield


@pytest.fixture
def replays(gpu, monkeypatch):
    """Gains an entry at each replay."""
    calls, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: (calls.append(None), replay(tape)))
    return calls


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_masked_updates_follow_those_that_read_each_loss_and_skip_the_same_steps(optimizer, precision, monkeypatch):
    def train(out):
        options = {"optimizer": optimizer, "weight_decay": 0.1, "lr": 0.01, "mixed_precision": precision}
        Trainer(Faulty({1, 8}), loader(), out=out, steps=12, ema_power=1, **options).train()

    with monkeypatch.context() as patch:
        patch.setattr("ddpm_trainer.training.updaters.obstacle_to_masking", lambda *_: "this is the reference")
        train("read")
    masked, admits = [], MaskedUpdater.admits
    monkeypatch.setattr(MaskedUpdater, "admits", lambda *given: masked.append(None) or admits(*given))
    train("masked")
    assert len(masked) == 12
    for name in ("skipped", "lr", "ema_decay"):
        assert column("masked", name) == column("read", name)
    ours, theirs = checkpoint("masked"), checkpoint("read")
    assert ours["opt"]["param_groups"] == theirs["opt"]["param_groups"] and ours["scaler"] == theirs["scaler"]
    assert ours["ema"]["step"] == theirs["ema"]["step"] and ours["ema"]["initted"]
    # The biases before the batch norm have a gradient of pure rounding, which Adam magnifies.
    for part, name in (("model", "body.3.weight"), ("model", "head.weight"), ("ema", "ema_model.body.3.weight")):
        torch.testing.assert_close(
            ours[part][name], theirs[part][name], rtol=0, atol=1e-5 if precision == "no" else 2e-3
        )


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_a_masked_step_changes_no_bit(optimizer, factor):
    for out, stop in (("before", 3), ("after", 4)):
        options = {"optimizer": optimizer, "weight_decay": 0.1, "stop_at_step": stop}
        Trainer(Faulty({4}, factor), loader(), out=out, steps=9, **options).train()
    before, after = (checkpoint(f"{out}/model-last.pt") for out in ("before", "after"))
    assert_identical(*([each["model"], each["ema"], each["opt"]["state"]] for each in (before, after)))


def test_a_hook_around_the_update_still_misses_a_skipped_one(gpu, capsys):
    class Noting(Hook):
        def before_step(self, trainer):
            seen.append(trainer.step)

    seen = []
    Trainer(Faulty({2}), loader(), out="run", steps=3, hooks=[Noting()], capture=True).train()
    assert seen == [1, 3] and "since a hook has before_step" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon --mixture-clusters 2 --class-conditional --flip --shift 1 --dropout 0.1 --weight-decay 0.1",
        "--network transformer --widths 16 --depth 2 --objective edm --mixed-precision bf16",
        "--network ddpm-unet --widths 8,8 --attention-stages 1 --objective ddpm --min-snr 5",
        "--batch-size 1 --feature-loss 0.5 --critic-loss 0.1 --repa-loss 0.2 --loss-network resnet",
    ],
)
def test_replays_give_the_bits_of_eager_steps_and_resume(tiny, replays, flags, tmp_path, capsys):
    if "resnet" in flags:
        write_loss_network(tmp_path / "resnet")
    flags += " --steps 7 --warmup-steps 3 --save-every 3"
    tiny(f"{flags} --out eager")
    assert not replays
    tiny(f"{flags} --out captured --capture --stop-at-step 4")
    tiny(f"{flags} --out captured")
    output = capsys.readouterr()
    assert output.out.count(CAPTURED) == 2, output.err
    assert len(replays) == 7 + 2 * 2  # each launch checks two
    assert_same_run("eager", "captured")


def test_a_gpus_run_follows_the_cpus(tiny):
    flags = "--steps 8 --optimizer muon --widths 8,16 --depth 2 --res-blocks 2 --mixture-clusters 2 --lr 1e-2 --flip"
    tiny(f"{flags} --out cpu")
    with as_if_on_a_gpu():
        tiny(f"{flags} --out gpu")
    for name in ("loss", "grad_norm"):
        assert column("gpu", name) == pytest.approx(column("cpu", name), rel=1e-3)


class Poisoned(Regression):
    def forward(self, batch):
        return super().forward(batch)["loss"] / batch.sum().ne(0)


def test_a_graph_goes_through_phases_short_batches_and_skips(replays, capsys):
    batches = [torch.rand(4, 4, generator=torch.Generator().manual_seed(seed)) for seed in range(10)]
    batches[0], batches[4], batches[7] = torch.zeros(4, 4), batches[4][:3], torch.zeros(4, 4)
    for out in ("eager", "captured"):
        model, phases = Poisoned(), [{"steps": 5}, {"steps": 5, "train": "head"}]
        options = {"groups": {"head": model.head.parameters()}, "phases": phases, "capture": out == "captured"}
        Trainer(model, iter(batches), out=out, **options).train()
    assert capsys.readouterr().out.count(CAPTURED) == 2 and len(replays) == 9 + 2 * 2
    assert [row["step"] for row in rows("captured") if row.get("skipped")] == [1, 8]
    assert_same_run("eager", "captured")


class Reading(Regression):
    def forward(self, batch):
        loss = super().forward(batch)["loss"]
        return loss if loss > 0 else -loss


class Masking(Regression):
    def forward(self, batch):
        return super().forward(batch)["loss"] + batch[batch > 0].sum()


class DrawingInPython(Regression):
    def forward(self, batch):
        return super().forward(batch)["loss"] * (1 + random.random())


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (Reading, {}, "would wait for the device"),
        (Masking, {}, "would wait for the device"),
        (DrawingInPython, {}, "differs from an eager step in its loss"),
        (Regression, {"accumulate": 2}, "--accumulate"),
        (Regression, {"mixed_precision": "fp16"}, "fp16"),
        (Regression, {"optimizer": "prodigy"}, "neither muon nor"),
    ],
)
def test_on_any_doubt_it_says_so_once_and_trains_as_without_a_graph(gpu, kind, options, reason, capsys):
    for out in ("eager", "captured"):
        Trainer(kind(), loader(5), out=out, steps=4, capture=out == "captured", **options).train()
    output = capsys.readouterr()
    assert output.err.count("without --capture") == 1 and reason in output.err and CAPTURED not in output.out
    assert_same_run("eager", "captured")


@pytest.mark.parametrize(("frozen", "part"), [("_rates", "weights"), ("_ema_weight", "EMA")])
def test_the_check_notices_a_number_that_is_not_at_a_fixed_address(gpu, monkeypatch, capsys, frozen, part):
    def begin_step(updater, *arguments):
        old = getattr(updater, frozen)
        setattr(updater, frozen, [rate.clone() for rate in old] if frozen == "_rates" else old.clone())
        real(updater, *arguments)

    real = MaskedUpdater.begin_step
    monkeypatch.setattr(MaskedUpdater, "begin_step", begin_step)
    Trainer(Regression(), loader(5), out="run", steps=4, warmup_steps=4, ema_power=1, capture=True).train()
    assert f"differs from an eager step in its {part}" in capsys.readouterr().err


def test_on_a_cpu_capture_is_declined(tiny, capsys):
    tiny("--out run --steps 1 --capture")
    assert "since the device is cpu" in capsys.readouterr().err


def test_the_next_batch_is_made_before_the_step_is_read(gpu, tiny, monkeypatch):
    from ddpm_trainer.training import loop

    events, batch_at, reduce_step = [], TrainingStream.batch_at, loop.reduce_step
    monkeypatch.setattr(TrainingStream, "batch_at", lambda *given: events.append(given[2]) or batch_at(*given))
    monkeypatch.setattr(loop, "reduce_step", lambda *given: events.append("read") or reduce_step(*given))
    tiny("--out run --steps 2 --accumulate 1")  # which spares the trial of memory
    assert events == [1, 2, "read", 3, "read"]


def test_a_backward_pass_that_cannot_be_compiled_leaves_the_run_eager(monkeypatch, capsys):
    from torch._dynamo.backends.common import aot_autograd

    def failing(graph, inputs):
        raise RuntimeError("no compiler")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=failing)
    real = nn.Module.compile
    monkeypatch.setattr(nn.Module, "compile", lambda module: real(module, backend=backend))
    for out in ("plain", "compiled"):
        Trainer(Regression(), loader(), out=out, steps=2, compile=out == "compiled").train()
    assert "Compiling failed" in capsys.readouterr().err
    assert_same_run("plain", "compiled")
