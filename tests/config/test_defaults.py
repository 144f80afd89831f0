import re

import numpy as np
import pytest
import torch

from ddpm_trainer import load
from ddpm_trainer.core.batch import Condition
from tests.helpers import assert_identical, assert_same_run, checkpoint, succeed, trainer_for, write_pictures


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """On enough images for a mixture."""
    many = write_pictures(tmp_path_factory.mktemp("many") / "pictures", 130)
    return f"train --data {many} --batch-size 4 --num-samples 0"


def test_the_network_grows_with_the_length_in_any_unit(train, capsys, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.preparation.time_steps", lambda *_: 1.0)

    def widths(length):
        succeed(f"{train} {length} --dry-run")
        return re.search(r"unet ([\d,]+),", capsys.readouterr().out)[1]

    assert [widths(f"--steps {steps}") for steps in (10, 14_000, 500_000)] == ["16,64", "24,96", "24,128"]
    assert widths("--epochs 7000") == widths("--minutes 7") == "24,96"


def test_a_run_keeps_its_mixture_and_its_network_on_any_threads_and_at_any_length(train):
    succeed(f"{train} --out whole --steps 4 --threads 1")
    succeed(f"{train} --out broken --steps 4 --threads 1 --stop-at-step 2")
    succeed("train --out broken")
    assert_same_run("whole", "broken")
    succeed(f"{train} --out other --steps 1 --threads 2 --seed 1")
    assert_identical(load("whole").mixture.state_dict(), load("other").mixture.state_dict())
    succeed("train --out whole --steps 500000 --stop-at-step 5")
    assert checkpoint("whole/model-last.pt")["settings"]["widths"] == [16, 64]


def test_lengthening_a_trial_says_once_that_a_new_run_would_get_a_larger_network(train, capsys):
    succeed(f"{train} --out run --steps 2")
    for flags, is_warned in (("--steps 9", False), ("--steps 500000", True), ("--steps 500000", False)):
        succeed(f"train --out run {flags} --stop-after-minutes 1e-9")
        assert ("gets --widths 24,128" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize("objective", ["flow", "edm", "ddpm --prediction clean", "ddpm --prediction noise"])
def test_an_untrained_model_draws_the_kinds_of_its_data(objective):
    shades = np.tile([40, 200, 200, 200], 40)[:, None, None]
    np.save("two.npy", (shades + np.random.default_rng(0).integers(-5, 6, (160, 8, 8))).astype(np.uint8))
    succeed(f"train --data two.npy --out run --steps 1 --lr 1e-12 --num-samples 0 --objective {objective}")
    drawn = 255 * load("run").sample(128).flatten(1)
    dark, light = ((drawn - shade).abs().amax(1).lt(20).float().mean() for shade in (40, 200))
    assert dark + light > 0.97 and dark == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("flags", ["--lora-rank 2", "--no-class-conditional"])
def test_a_fine_tune_and_its_export_keep_the_mixture(train, pictures, flags):
    succeed(f"{train} --out base --steps 2 --class-conditional")
    succeed(f"train --data {pictures} --from base --out run --steps 1 --num-samples 0 {flags}")
    succeed("export run --out exported")
    assert torch.equal(load("exported").mixture.centres, load("base").mixture.centres)
    torch.testing.assert_close(load("exported").sample(2), load("run").sample(2), atol=1e-4, rtol=0)


def test_the_network_neither_trains_nor_draws_above_the_noise_of_the_handover(train):
    trainer = trainer_for(data=train.split()[2], steps=1, batch_size=256)
    model, times = trainer.model, []
    model.network.register_forward_hook(lambda _, inputs, __: times.append(inputs[1] / 1000))
    torch.nn.init.ones_(model.network.head.bias)
    model(trainer._run.feed.peek()[0].batch)
    handover = float((-model.mixture.handover).sigmoid())
    assert handover - 0.01 < times.pop().max() < handover + 0.003
    model.eval().sample(1)
    assert 5 < len(times) < 15 and torch.cat(times).max() <= handover
    # In a batch of both kinds, each image is treated as it would be alone.
    noisy, half_logsnr = torch.randn(2, 3, 8, 8), model.mixture.handover + torch.tensor([-0.1, 0.1])
    predict = model.predictor(Condition(), torch.tensor([False]))
    with torch.no_grad():
        alone = [predict(noisy[[n]], half_logsnr[[n]]) for n in range(2)]
        torch.testing.assert_close(predict(noisy, half_logsnr), torch.cat(alone))


def test_a_fine_tune_can_overrule_the_old_mixture_at_any_noise(train):
    succeed(f"{train} --out base --steps 1")
    np.save("dark.npy", np.full((4, 8, 8, 3), 30, np.uint8))
    succeed("train --data dark.npy --from base --out run --steps 60 --lr 1e-2 --batch-size 16 --num-samples 0")
    first_guesses = [255 * load(out).sample(8, steps=1).mean() for out in ("base", "run")]
    assert first_guesses == pytest.approx([128, 30], abs=25)


def test_a_fine_tune_that_keeps_the_handover_begins_as_its_base_and_is_warned(train, capsys):
    succeed(f"{train} --out base --steps 20")
    for out, flags in (("kept", "--mixture-first"), ("dropped", "")):
        succeed(f"{train} --from base --out {out} --steps 1 --lr 1e-12 {flags}")
        assert ("--no-mixture-first" in capsys.readouterr().err) == (out == "kept")
    base, kept, dropped = (load(out).sample(2) for out in ("base", "kept", "dropped"))
    assert (kept - base).abs().max() < 1e-4 < (dropped - base).abs().max()


@pytest.mark.parametrize("change", ["--network ddpm-unet", "--mixture-clusters 0"])
def test_a_stored_config_gives_up_its_mixture(train, change):
    succeed(f"{train} --out first --steps 1")
    succeed(f"train --config first/config.toml --out second {change}")
    assert load("first").spec.mixture.mixture_first and load("second").spec.mixture is None


def test_a_warm_up_in_epochs_is_cut_to_fit_only_where_the_default_batch_decides_its_steps(train, capsys, refused):
    command = f"train --data {train.split()[2]} --warmup-epochs 50 --num-samples 0"
    for out, stop in (("whole", 3), ("broken", 1), ("broken", 3)):
        succeed(f"{command} --steps 3 --out {out} --stop-at-step {stop}")
    assert "after 3 warm-up steps" in capsys.readouterr().out
    assert_same_run("whole", "broken")
    for flags in ("--steps 3 --batch-size 4", "--epochs 1"):
        assert "is longer than" in refused(f"{command} {flags}")


def test_the_mixture_sees_flips_and_counts_copies_once(capsys):
    images = np.random.default_rng(0).integers(0, 150, (160, 16, 16), np.uint8)
    images[:, :, :8] += 100
    np.save("left.npy", images.repeat(3, 0))
    succeed("train --data left.npy --flip --out run --steps 1 --num-samples 0 --held-out 0")
    assert "10 clusters" in capsys.readouterr().out and load("run").mixture.mean.abs().max() < 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mixture-clusters 33", "4 images to a cluster"),
        ("--mixture-clusters 8 --network ddpm-unet", "--mixture-clusters needs --network unet or transformer"),
        ("--mixture-clusters 0 --mixture-first", "needs a model with a mixture"),
        ("--huber-delta 1 --objective edm", "--huber-delta needs --objective flow"),
        ("--final-noise 0.1 --objective edm", "--final-noise needs --objective flow"),
    ],
)
def test_mistakes(train, refused, flags, message):
    assert message in refused(f"{train} {flags}")
