"""The rule for health, on series of losses alone."""

import numpy as np
import pytest

from ddpm_trainer.training.health import Health

STEPS = np.arange(1, 3001)
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=len(STEPS))
FALLING = (0.05 + 1 / STEPS) * np.exp(0.2 * NOISE)


def judge(losses, health=None, max_rise=1000):
    history = [health or Health()]
    for loss in losses:
        history.append(history[-1].after_loss(float(loss), max_rise))
    return history[1:]


USUAL = {
    "falling": FALLING,
    "large": 1e9 * FALLING,
    "tiny": 1e-9 * FALLING,
    "negative": -50 * np.log(STEPS + 1) + NOISE,
    "through zero": 1 - STEPS / 1000 + 0.1 * NOISE,
    "around zero": NOISE,
    "converging to zero": np.exp(-STEPS / 20 + 2 * NOISE),
    "zero": 0 * STEPS,
    "zero at first": np.where(STEPS < 5, 0, 1e6 * FALLING),
    "over three decades": 10 ** RANDOM.uniform(-3, 0, len(STEPS)),
    "spiky": np.where(STEPS % 37 < 2, 1e8, 1) * FALLING * np.where(STEPS == 1, 1e-8, 1),
    "rising a little": (1 + STEPS / 1500) * np.exp(0.2 * NOISE),
    "a game": 3 * np.sin(STEPS / 50) + NOISE,
}


@pytest.mark.parametrize("kind", USUAL)
def test_no_usual_loss_is_high_for_long(kind):
    history = judge(USUAL[kind])
    assert max(health.exploded_streak for health in history) <= 2
    assert np.mean([health.high_streak > 2 for health in history]) < 0.01


@pytest.mark.parametrize("factor", [np.where(STEPS > 1000, 10, 1), np.where(STEPS > 1000, 500, 1), STEPS**2])
def test_a_far_harder_task_is_high_and_never_exploded(factor):
    history = judge(factor * FALLING)
    assert history[-1].high_streak > 0
    assert not any(health.exploded_streak for health in history)


@pytest.mark.parametrize("start", [30, 1000])
@pytest.mark.parametrize("growth", [1.01, 1.05, 2])
def test_a_blow_up_at_any_speed_is_high_early_and_exploded_later(growth, start):
    rise = growth ** np.clip(STEPS - start, 0, np.log(1e12) / np.log(growth))
    history = judge(FALLING * rise)
    assert history[-1].exploded_streak >= 20
    assert rise[-history[-1].high_streak - 1] < 25


def test_a_blow_up_from_the_first_step_does_not_become_the_usual():
    assert judge(10.0 ** np.minimum(STEPS[:40] - 1, 9))[-1].exploded_streak >= 20


def test_a_new_phase_may_have_any_level_but_does_not_excuse_a_blow_up():
    well = judge(FALLING)[-1]
    assert judge(1e6 * FALLING[-30:], well.in_new_phase())[-1].high_streak == 0
    unwell = judge([1e6] * 5, well)[-1]
    assert judge([1e6] * 5, unwell.in_new_phase())[-1].exploded_streak == 10


def test_the_limit_can_be_moved_or_lifted():
    streaks = [judge([1, 1, 50], max_rise=limit)[-1] for limit in (10, 100, 0)]
    assert [(health.exploded_streak, health.high_streak) for health in streaks] == [(1, 1), (0, 1), (0, 0)]
