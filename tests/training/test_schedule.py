import math
from typing import get_args

import pytest
from diffusers.optimization import get_scheduler
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

from ddpm_trainer.config.lengths import epochs_to_steps
from ddpm_trainer.config.schedule import PhaseSpec, ScheduleName, ScheduleOptions, ScheduleSpec
from ddpm_trainer.training.calibration import seconds_to_spend
from ddpm_trainer.training.schedule import is_milestone, learning_rates, rate_factor, split_batch
from tests.helpers import checkpoint, column, names, rows, succeed, write_pictures


@given(st.integers(1, 5000), st.integers(1, 64))
def test_shares_cover_the_batch_once_and_evenly(batch_size, parts):
    cut = split_batch(batch_size, parts)
    assert [position for share in cut for position in share] == list(range(batch_size))
    assert len(cut) == parts and max(map(len, cut)) - min(map(len, cut)) <= 1


@given(st.sampled_from(get_args(ScheduleName)), st.integers(1, 300), st.data())
def test_a_rate_rises_through_the_warm_up_and_never_after(schedule, total, data):
    warmup = data.draw(st.integers(0, total))
    factors = [rate_factor(schedule, step, warmup, total) for step in range(1, total + 1)]
    assert all(0 < factor <= 1 for factor in factors) and max(factors) == 1
    assert factors[:warmup] == sorted(set(factors[:warmup]))
    assert factors[warmup:] == sorted(factors[warmup:], reverse=True)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_decay_agrees_with_diffusers(schedule):
    theirs = get_scheduler(
        schedule, optim.SGD(nn.Linear(1, 1).parameters(), lr=1), num_warmup_steps=5, num_training_steps=20
    )
    for step in range(6, 21):
        assert rate_factor(schedule, step, 5, 20) == pytest.approx(theirs.lr_lambdas[0](step - 1))


def test_wsd_and_inverse_square_root():
    assert [rate_factor("wsd", step, 2, 8) for step in range(1, 9)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert rate_factor("inverse-sqrt", 400, 100, 1000) == 0.5


@given(st.integers(1, 999), st.integers(1, 10_000))
def test_fractions_of_epochs_round_up_without_float_error(hundredths, epoch_length):
    assert epochs_to_steps(hundredths / 100, epoch_length) == -(-hundredths * epoch_length // 100)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 40))
def test_each_phase_has_its_own_curve_and_ends_in_a_milestone(lengths, save_every):
    plan = ScheduleSpec(
        tuple(PhaseSpec(steps, 0, "linear", {"a": 2.0}) for steps in lengths), save_every, ScheduleOptions()
    )
    rates = [learning_rates(plan, step)["a"] for step in range(1, plan.total_steps + 1)]
    assert rates == pytest.approx([2 * left / steps for steps in lengths for left in range(steps, 0, -1)])
    assert all(is_milestone(plan, end) for end in plan.phase_ends)


def test_an_epoch_of_8_images_in_pairs_is_4_steps_that_complete_the_decay():
    write_pictures("eight", 8)
    succeed("train --recipe tiny --data eight --batch-size 2 --accumulate 2 --epochs 1 --lr 1e-3 --lr-schedule linear")
    assert column("results/eight", "lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])


def test_a_fixed_epoch_length_counts_for_length_and_warm_up(tiny):
    tiny("--out run --epochs 2.5 --epoch-length 4 --warmup-epochs 1 --lr 1 --lr-schedule constant --stop-at-step 5")
    assert column("run", "lr") == [0.25, 0.5, 0.75, 1, 1]
    assert checkpoint("run/model-last.pt")["settings"]["steps"] == 10


def test_the_last_step_is_a_milestone(tiny):
    tiny("--out run --steps 7 --save-every 5 --num-samples 3 --sample-every 2")
    assert [checkpoint(f"run/{name}")["step"] for name in names("run", "*.pt")] == [5, 7]
    assert names("run", "*.png") == ["preview-2.png", "preview-4.png", "preview-6.png", "sample-1.png", "sample-2.png"]
    assert column("run", "step") == list(range(1, 8))


def test_minutes_are_calibrated_once_and_leave_no_trace(tiny, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.05)
    tiny("--out timed --minutes 0.01 --stop-at-step 1")
    total = checkpoint("timed/model-last.pt")["settings"]["steps"]
    tiny("--out timed --minutes 0.01")
    tiny(f"--out counted --steps {total}")
    assert rows("timed") == rows("counted")


def test_a_longer_run_is_timed_for_longer():
    assert [seconds_to_spend(minutes) for minutes in (None, 0.5, 4, 600)] == pytest.approx([3, 3, 12, 30])


def test_an_inherited_warm_up_shrinks_to_fit_and_then_stays(tiny, tmp_path):
    (tmp_path / "long.toml").write_text('epochs = 9000\nwarmup_steps = 5000\nlr = 1e-3\nlr_schedule = "cosine"')
    tiny("--out run --config long.toml --steps 20")
    tiny("--out run --config long.toml --steps 40")
    rates = column("run", "lr")
    assert rates[:3] == [0.5e-3, 1e-3, 1e-3]
    assert rates[20:] == pytest.approx([1e-3 * (1 + math.cos(math.pi * (step - 2) / 38)) / 2 for step in range(20, 40)])


def test_choosing_an_optimizer_resets_an_inherited_rate(tiny):
    tiny("--out run --steps 2 --optimizer prodigy")
    assert rows("run")[0]["lr"] == 1 and 0 < rows("run")[0]["lr_effective"] < 1e-5
