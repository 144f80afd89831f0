import pytest
import torch

from tests.helpers import ROOT, assert_same_run, checkpoint, finish, launch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("precision", "flags"), [("no", ""), ("bf16", ""), ("fp16", ""), ("bf16", "--compile")])
def test_a_deterministic_run_resumes_to_the_bit(pictures, precision, flags):
    command = f"{ROOT / 'train.py'} --recipe tiny --data {pictures} --steps 20 --optimizer muon --dropout 0.1 {flags}"
    for out, stop in (("whole", 20), ("broken", 9), ("broken", 20)):
        arguments = f"{command} --deterministic --out {out} --stop-at-step {stop}"
        output = finish(launch(arguments, 1, f"--mixed_precision {precision}", None, {"ACCELERATE_USE_CPU": "false"}))
        assert "on cuda" in output and "failed" not in output
    assert_same_run("whole", "broken")
    assert checkpoint("whole")["ema"]["step"] > 10
