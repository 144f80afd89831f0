import pytest

from ddpm_trainer import Trainer
from ddpm_trainer.training.decision import Action, StopFlags, decide
from ddpm_trainer.training.health import Streaks
from tests.helpers import Regression, loader

NOTHING, SIGNAL, PAUSE, TIMER = StopFlags(), StopFlags(signal=15), StopFlags(pause=True), StopFlags(save=True)
MILESTONE = Action(milestone=True, save=True, sample=True)
DIVERGED = Action(stop=True, diverged=True)
WELL = Streaks()


def skips(count):
    return Streaks(count, count, count)


def config(**settings):
    """Of 25 steps, with milestones at 10, 13 (where a phase ends), 20 and 25, and previews at multiples of 4."""
    settings = {
        "phases": [{"steps": 13}, {"steps": 12}],
        "save_every": 10,
        "sample_every": 4,
        "max_skips": 3,
    } | settings
    return Trainer(Regression(), loader(), out="run", **settings)._run.config


@pytest.mark.parametrize(
    ("step", "streaks", "flags", "expected"),
    [
        pytest.param(1, WELL, NOTHING, Action(), id="an ordinary step"),
        pytest.param(4, WELL, NOTHING, Action(save=True, sample=True), id="a preview"),
        pytest.param(10, WELL, NOTHING, MILESTONE, id="a milestone"),
        pytest.param(13, WELL, NOTHING, MILESTONE, id="the end of a phase"),
        pytest.param(20, WELL, NOTHING, MILESTONE, id="a milestone that is also a preview"),
        pytest.param(25, WELL, NOTHING, MILESTONE._replace(stop=True), id="the last step"),
        pytest.param(1, WELL, TIMER, Action(save=True), id="the save timer"),
        pytest.param(10, WELL, TIMER, MILESTONE, id="the save timer at a milestone"),
        pytest.param(1, WELL, PAUSE, Action(save=True, stop=True), id="a pause"),
        pytest.param(10, WELL, PAUSE, MILESTONE._replace(stop=True), id="a pause has time for its grid"),
        pytest.param(1, WELL, SIGNAL, Action(save=True, stop=True), id="a signal"),
        pytest.param(4, WELL, SIGNAL, Action(save=True, stop=True), id="a signal drops a preview"),
        pytest.param(10, WELL, SIGNAL, Action(milestone=True, save=True, stop=True), id="a signal puts off a grid"),
        pytest.param(25, WELL, SIGNAL, MILESTONE._replace(stop=True), id="but not the last, which no launch follows"),
        pytest.param(1, skips(2), NOTHING, Action(), id="a short streak of skips"),
        pytest.param(10, skips(2), NOTHING, MILESTONE, id="a short streak at a milestone"),
        pytest.param(1, skips(3), NOTHING, DIVERGED, id="divergence"),
        pytest.param(20, skips(3), TIMER, DIVERGED, id="divergence at a milestone"),
        pytest.param(25, skips(3), SIGNAL, DIVERGED, id="divergence outranks every other reason to save"),
    ],
)
def test_what_follows_a_step(step, streaks, flags, expected):
    assert decide(step, streaks, flags, config()) == expected


@pytest.mark.parametrize(
    ("stop_at_step", "step", "expected"),
    [(7, 6, Action()), (7, 7, Action(save=True, stop=True)), (99, 25, MILESTONE._replace(stop=True))],
)
def test_a_launch_stops_at_its_last_step(stop_at_step, step, expected):
    assert decide(step, WELL, NOTHING, config(stop_at_step=stop_at_step)) == expected


@pytest.mark.parametrize(
    ("step", "streaks", "settings", "diverged"),
    [
        pytest.param(21, Streaks(0, 19, 19), {}, False, id="an explosion may yet pass"),
        pytest.param(21, Streaks(0, 20, 20), {}, True, id="but not after 20 steps"),
        pytest.param(21, Streaks(2, 20, 20), {}, True, id="of which some may be skips"),
        pytest.param(22, Streaks(20, 21, 21), {"max_skips": 50}, False, id="more skips are allowed"),
        pytest.param(25, Streaks(0, 0, 24), {}, False, id="a high loss alone stops nothing"),
        pytest.param(25, Streaks(0, 2, 2), {}, False, id="a spike at the end"),
        pytest.param(25, Streaks(0, 3, 3), {}, True, id="an explosion at the end"),
        pytest.param(25, skips(3), {"max_skips": 9}, True, id="skips at the end"),
        pytest.param(25, skips(3), {"max_skips": 9, "max_loss_rise": 0}, False, id="overruled"),
        pytest.param(7, skips(3), {"max_skips": 9, "stop_at_step": 7}, False, id="a pause among bad batches"),
        pytest.param(7, Streaks(3, 3, 4), {"max_skips": 9, "stop_at_step": 7}, True, id="a pause after a rise"),
        pytest.param(7, Streaks(3, 3, 3, True), {"max_skips": 9, "stop_at_step": 7}, True, id="or after a new rate"),
    ],
)
def test_when_a_run_has_diverged(step, streaks, settings, diverged):
    assert decide(step, streaks, NOTHING, config(**settings)).diverged == diverged


def test_all_processes_follow_what_any_asks_for():
    assert StopFlags.reduce_max([TIMER, NOTHING, SIGNAL]) == StopFlags(signal=15, pause=False, save=True)
