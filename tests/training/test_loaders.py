import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ddpm_trainer import Trainer, TrainerError
from tests.helpers import Regression, assert_same_run, loader, rows


class Noting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, batch):
        self.seen += torch.as_tensor(batch[0] if isinstance(batch, list) else batch).tolist()
        return self.weight.sum()


class Stateful:
    def __init__(self):
        self.generator, self.place = np.random.RandomState(0), 0

    def __iter__(self):
        while self.place < 3:
            self.place += 1
            yield torch.tensor(self.generator.rand(4, 4)).float()
        self.place = 0

    def state_dict(self):
        return {"generator": self.generator.get_state(), "place": np.int64(self.place)}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.place = state["place"]


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_data_loader_is_cycled_and_reshuffled(generator):
    model, data = Noting(), DataLoader(TensorDataset(torch.arange(10)), 2, shuffle=True, generator=generator)
    Trainer(model, data, out="run", accumulate=3, epochs=2.5).train()
    passes = [tuple(model.seen[first : first + 10]) for first in (0, 10, 20)]
    assert len(model.seen) == 30 and len(set(passes)) == 3
    assert all(sorted(each) == list(range(10)) for each in passes)


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(Counting(), 2),
        DataLoader(range(5), batch_sampler=[[0, 1], [2, 3], [4]]),
        list(torch.arange(5).split(2)),
    ],
)
def test_other_kinds_of_data_keep_their_own_batches(data):
    model = Noting()
    Trainer(model, data, out="run", steps=5).train()
    assert model.seen == [0, 1, 2, 3, 4, 0, 1, 2, 3]


def test_an_ordinary_data_loader_resumes_exactly_with_any_number_of_workers(capsys):
    Trainer(Regression(), loader(), out="whole", steps=12).train()
    Trainer(Regression(), loader(num_workers=2), out="broken", steps=12, stop_at_step=7).train()
    Trainer(Regression(), loader(), out="broken", steps=12).train()
    assert_same_run("whole", "broken")
    assert "state_dict" not in capsys.readouterr().err


@pytest.mark.parametrize("stop", [2, 3])
def test_a_loader_with_a_state_dict_resumes_exactly(stop):
    Trainer(Regression(), Stateful(), out="whole", steps=8).train()
    Trainer(Regression(), Stateful(), out="broken", steps=8, stop_at_step=stop).train()
    Trainer(Regression(), Stateful(), out="broken", steps=8).train()
    assert_same_run("whole", "broken")


def test_one_without_is_said_to_be_inexact_once(capsys):
    for stop in (2, 4):
        Trainer(Regression(), itertools.repeat(torch.eye(4)), out="run", steps=4, stop_at_step=stop).train()
    assert capsys.readouterr().err.count("has no state_dict") == 1


def test_timing_uses_up_no_batch(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    model = Noting()
    Trainer(model, (torch.tensor([n]) for n in itertools.count()), out="run", minutes=5, stop_at_step=3).train()
    assert model.seen == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([torch.eye(4)] * 2), {"steps": 3}, "ran dry after 2"),
        (itertools.repeat(torch.eye(4)), {"epochs": 1}, "epoch_length"),
        (itertools.repeat(torch.eye(4)), {}, "give steps or minutes"),
        (TensorDataset(torch.eye(4)), {"steps": 1}, "wrap the dataset"),
        ([], {"steps": 1}, "empty"),
    ],
)
def test_data_that_cannot_serve_is_named(data, options, message):
    with pytest.raises(TrainerError, match=message):
        Trainer(Regression(), data, out="run", **options).train()


def test_an_endless_sampler_is_not_listed():
    model = Noting()
    Trainer(model, DataLoader(range(3), 2, sampler=itertools.cycle(range(3))), out="run", steps=2).train()
    assert model.seen == [0, 1, 2, 0]


def test_a_state_that_cannot_be_saved_is_named_before_the_first_step():
    data = Stateful()
    data.state_dict = lambda: {"file": Path("shard")}
    with pytest.raises(TrainerError, match="only tensors and plain values"):
        Trainer(Regression(), data, out="run", steps=9).train()
    assert not rows("run")
