import pytest

from ddpm_trainer import Trainer
from ddpm_trainer.training.decision import Action, StopFlags, decide
from tests.helpers import Regression, loader

NOTHING, SIGNAL, PAUSE, TIMER = StopFlags(), StopFlags(signal=15), StopFlags(pause=True), StopFlags(save=True)
MILESTONE = Action(milestone=True, save=True, sample=True)
DIVERGED = Action(stop=True, diverged=True)


def config(**settings):
    """Of 25 steps, with milestones at 10, 13 (where a phase ends), 20 and 25, and previews at multiples of 4."""
    settings |= {"phases": [{"steps": 13}, {"steps": 12}], "save_every": 10, "sample_every": 4, "max_skips": 3}
    return Trainer(Regression(), loader(), out="run", **settings)._run.config


@pytest.mark.parametrize(
    ("step", "streak", "flags", "expected"),
    [
        pytest.param(1, 0, NOTHING, Action(), id="an ordinary step"),
        pytest.param(4, 0, NOTHING, Action(save=True, sample=True), id="a preview"),
        pytest.param(10, 0, NOTHING, MILESTONE, id="a milestone"),
        pytest.param(13, 0, NOTHING, MILESTONE, id="the end of a phase"),
        pytest.param(20, 0, NOTHING, MILESTONE, id="a milestone that is also a preview"),
        pytest.param(25, 0, NOTHING, MILESTONE._replace(stop=True), id="the last step"),
        pytest.param(1, 0, TIMER, Action(save=True), id="the save timer"),
        pytest.param(10, 0, TIMER, MILESTONE, id="the save timer at a milestone"),
        pytest.param(1, 0, PAUSE, Action(save=True, stop=True), id="a pause"),
        pytest.param(10, 0, PAUSE, MILESTONE._replace(stop=True), id="a pause has time for its grid"),
        pytest.param(1, 0, SIGNAL, Action(save=True, stop=True), id="a signal"),
        pytest.param(4, 0, SIGNAL, Action(save=True, stop=True), id="a signal drops a preview"),
        pytest.param(10, 0, SIGNAL, Action(milestone=True, save=True, stop=True), id="a signal puts off a grid"),
        pytest.param(25, 0, SIGNAL, MILESTONE._replace(stop=True), id="but not the last, which no launch follows"),
        pytest.param(1, 2, NOTHING, Action(), id="a short streak of skips"),
        pytest.param(10, 2, NOTHING, MILESTONE, id="a short streak at a milestone"),
        pytest.param(1, 3, NOTHING, DIVERGED, id="divergence"),
        pytest.param(20, 3, TIMER, DIVERGED, id="divergence at a milestone"),
        pytest.param(25, 3, SIGNAL, DIVERGED, id="divergence outranks every other reason to save"),
    ],
)
def test_what_follows_a_step(step, streak, flags, expected):
    assert decide(step, streak, flags, config()) == expected


@pytest.mark.parametrize(
    ("stop_at_step", "step", "expected"),
    [(7, 6, Action()), (7, 7, Action(save=True, stop=True)), (99, 25, MILESTONE._replace(stop=True))],
)
def test_a_launch_stops_at_its_last_step(stop_at_step, step, expected):
    assert decide(step, 0, NOTHING, config(stop_at_step=stop_at_step)) == expected


def test_all_processes_follow_what_any_asks_for():
    assert StopFlags.reduce_max([TIMER, NOTHING, SIGNAL]) == StopFlags(signal=15, pause=False, save=True)
