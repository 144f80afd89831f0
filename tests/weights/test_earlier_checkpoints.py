from pathlib import Path

import numpy as np
import pytest
import torch

from ddpm_trainer import load
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.weights.posthoc_ema import fit_factors, log_decays, power_for
from tests.helpers import checkpoint, names, pixels, succeed


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("length", [0.01, 0.05, 0.1, 0.28])
def test_a_length_is_the_deviation_of_the_weighting(length):
    times = np.linspace(0, 1, 200_001)
    assert np.cov(times, aweights=times ** power_for(length), ddof=0) ** 0.5 == pytest.approx(length, rel=1e-3)


@pytest.mark.parametrize("ceiling", [0.9999, 0.9])
def test_the_stated_error_is_that_on_random_walks(ceiling):
    walks, saves = np.random.default_rng(0).normal(size=(500, 4000)).cumsum(0), [100, 200, 300, 400, 500]

    def tracked(power, ceiling):
        averages = [walks[0]]
        for count, weights in enumerate(walks[1:], 2):
            averages.append(weights + min(ceiling, (1 - 1 / count) ** (power + 1)) * (averages[-1] - weights))
        return averages

    kept, wanted = tracked(17, ceiling), tracked(power_for(0.15), 1)[-1]
    factors, error = fit_factors(saves, log_decays(0, 500, UpdateOptions(ema_decay=ceiling, ema_power=17)), 0.15)
    mixed = sum(a * walks[save - 1] + b * kept[save - 1] for save, (a, b) in zip(saves, factors, strict=True))
    assert np.std(mixed - wanted) / np.std(walks[-1] - wanted) == pytest.approx(error, rel=0.05)
    assert factors.sum() == pytest.approx(1) and error < 0.3


def test_a_mixed_average_matches_one_that_was_tracked(tiny):
    flags = "--steps 60 --save-every 6 --lr-schedule constant"
    tiny(f"--out run {flags}")
    tiny(f"--out tracked {flags} --ema-power {power_for(0.15)}")
    succeed("export run --ema-length 0.15 --out mixed")
    wanted = flat(load("tracked"))
    assert (flat(load("mixed")) - wanted).norm() < 0.1 * (flat(load("run")) - wanted).norm()
    # An earlier milestone uses nothing that came after it, and a tracked length comes back exactly.
    succeed("export tracked/model-5.pt --ema-length 0.15 --out same")
    torch.testing.assert_close(flat(load("same")), flat(load("tracked/model-5.pt")), atol=1e-5, rtol=0)


def test_too_few_checkpoints_get_a_warning(tiny, capsys):
    tiny("--out run --steps 30")
    succeed("sample run --ema-length 0.2 --count 1 --out drawn")
    assert "rough average" in capsys.readouterr().err


def test_autoguidance_leads_from_the_guide_through_the_model_and_outlives_keep(tiny):
    tiny("--out whole --steps 20 --save-every 2")
    for stop in (3, 20):
        tiny(f"--out run --steps 20 --save-every 2 --keep 1 --stop-at-step {stop}")
    assert names("run", "*.pt") == ["guide.pt", "model-10.pt"] and checkpoint("run/guide.pt")["step"] == 4

    def drawn(arguments):
        succeed(f"sample {arguments} --count 1 --steps 1 --out drawn --overwrite")  # one step is linear in the denoiser
        return pixels("drawn/sample-000000.png")

    early, late, guided = drawn("whole/model-2.pt"), drawn("run"), drawn("run --autoguidance 2")
    inside = np.all([(each > 0) & (each < 255) for each in (early, late, guided)], axis=0)
    assert inside.mean() > 0.5 and abs(late - early)[inside].max() > 10
    assert abs(guided - (2 * late - early))[inside].max() <= 2
    assert all((drawn(each) == guided).all() for each in ("whole --guide 2", "run --guide whole/model-2.pt"))


def test_a_run_that_has_just_begun_takes_its_guide_from_what_there_is(tiny):
    tiny("--out run --steps 1000 --save-every 2 --stop-at-step 10")
    for out, flags in (("found", "--autoguidance 2"), ("named", "--guide 1")):
        succeed(f"sample run {flags} --count 1 --out {out}")
    assert (pixels("found/sample-000000.png") == pixels("named/sample-000000.png")).all()


def test_guidance_ignores_how_far_a_clamped_model_overshoots(tiny):
    tiny("--out run --steps 2 --save-every 1")
    for number, velocity in ((1, 100.0), (2, 20.0)):  # both estimate far below black
        saved = checkpoint(f"run/model-{number}.pt")
        saved["ema"]["ema_model.network.head.bias"].fill_(velocity)
        torch.save(saved, f"run/model-{number}.pt")
    succeed("sample run --autoguidance 2 --steps 1 --count 1 --out drawn")
    assert not pixels("drawn/sample-000000.png").any()
    succeed("sample run --autoguidance 2 --steps 1 --count 1 --no-clip-sample --out drawn --overwrite")
    assert pixels("drawn/sample-000000.png").all()


@pytest.fixture(scope="module")
def sources(pictures, tmp_path_factory):
    """A run with one milestone, its export, and a run of larger images."""
    folder = tmp_path_factory.mktemp("sources")
    train = f"train --recipe tiny --data {pictures} --num-samples 0"
    succeed(f"{train} --out {folder}/run --steps 2")
    succeed(f"{train} --out {folder}/larger --steps 1 --image-size 12")
    succeed(f"export {folder}/run --out {folder}/exported")
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{0}/run --autoguidance 2", "no earlier milestone"),
        ("{0}/run --guide 7", "no earlier milestone 7"),
        ("{0}/run --guide {0}/larger", "in its size"),
        ("{0}/exported --ema-length 0.1", "needs a run's checkpoints"),
        ("{0}/run --ema-length 0.1 --weights live", "only one of"),
        ("{0}/run --ema-length 0.5", "0.28"),
    ],
)
def test_mistakes(sources, refused, arguments, message):
    assert message in refused(f"sample {arguments.format(sources)} --out drawn")
    assert not Path("drawn").exists()
