"""The drill's comparison. tests/training/test_launcher.py runs the whole drill."""

import shutil
from pathlib import Path

import torch

from benchmarks.fault_drill import Run, differences


def test_each_kind_of_difference_is_found(tiny):
    tiny("--out whole --steps 4 --save-every 2 --num-samples 1 --sample-steps 2")
    shutil.copytree("whole", "broken")
    whole, broken = Run(Path("whole"), 1, 4, []), Run(Path("broken"), 1, 4, [])
    assert broken.newest_step() == 4 and differences(whole, broken) == []

    saved = torch.load("broken/model-2.pt", weights_only=True)
    next(iter(saved["model"].values())).add_(1e-6)
    torch.save(saved, "broken/model-2.pt")
    Path("broken/sample-1.png").unlink()
    broken.log.write_text(2 * whole.log.read_text())
    assert differences(whole, broken) == [
        "metrics.jsonl has not one row per step",
        "metrics.jsonl differs",
        "sample-1.png is missing",
        "model differs in model-2.pt",
    ]
