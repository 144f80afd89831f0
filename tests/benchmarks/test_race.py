import json

import numpy as np
import pytest
import torch

from benchmarks.race import peers
from benchmarks.race.__main__ import main
from benchmarks.race.entrants import Entrant, read_entrants
from benchmarks.race.sets import Split
from benchmarks.race.summary import plot, tabulate
from tests.helpers import ROOT

ROWS = [json.loads(line) for line in (ROOT / "benchmarks/race/results-cpu.jsonl").read_text().splitlines()]


def test_the_docs_show_the_stored_results(tmp_path):
    assert {(row["key"], row["minutes"]) for row in ROWS} == {
        (entrant.key, moment) for entrant in read_entrants() for moment in entrant.moments
    }
    assert tabulate(ROWS) in (ROOT / "docs/speed.md").read_text()
    plot(ROWS, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "sde-dpmsolver++"])
def test_a_peer_trains_and_gets_twenty_evaluations(sampler, tmp_path, monkeypatch):
    split = Split(np.zeros((8, 6, 6, 1), np.uint8), np.zeros(8))
    monkeypatch.setattr(peers, "open_set", lambda _: (split, split))
    options = {"widths": [8, 8, 8], "layers": 1}
    entrant = Entrant("small", "diffusers", "blank", 1e-6, samples=3, sampler=sampler, options=options)
    entrant.train(tmp_path, "cpu")
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module).__name__)):
        pixels, facts = entrant.draw(1e-6, tmp_path, "cpu")
    assert pixels.shape == (3, 6, 6, 1) and facts["steps"] == 2 and calls.count("UNet2DModel") == 20


def test_times_from_two_machines_are_not_mixed(tmp_path, monkeypatch, capsys):
    (results := tmp_path / "results.jsonl").write_text(stored := json.dumps(ROWS[0] | {"machine": "an abacus"}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("sys.argv", ["race", "tiles/", "--results", str(results), "--work", str(tmp_path)])
    with pytest.raises(SystemExit):
        main()
    assert "another machine, an abacus" in capsys.readouterr().err and results.read_text() == stored
