import json
from pathlib import Path

import torch

from benchmarks import photographs
from benchmarks.photograph_scores import coverage
from tests.helpers import write_pictures


def test_coverage_counts_the_real_images_that_have_a_sample_near():
    near, far = torch.arange(6.0), 100 + torch.arange(6.0)
    real = torch.cat([near, far])[:, None]
    assert coverage(torch.tensor([[2.5]]), real) == 0.5
    assert coverage(torch.tensor([[50.0]]), real) == 0


def test_it_trains_samples_and_scores(features):
    write_pictures("set/train", 8)
    write_pictures("set/test", 8, first=8)
    photographs.main(f"set --out out --count 6 {features} -- --recipe tiny --steps 3".split())
    scores = json.loads(Path("out/scores.json").read_text())
    assert scores["steps"] == 3 and scores["frechet"] > 0 and scores["copies"] == 0
    assert len(list(Path("out/samples").iterdir())) == 6
