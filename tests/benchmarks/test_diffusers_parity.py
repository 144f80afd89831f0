import diffusers
import pytest
import torch

from benchmarks import diffusers_parity
from tests.benchmarks.output import numbers
from tests.pretrained import pipelines


@pytest.fixture
def differences(capsys):
    """Runs the benchmark on a pipeline that predicts v. A random one that predicts noise saturates most pixels."""
    pipelines.unconditional("base")
    diffusers.DDPMScheduler(prediction_type="v_prediction").save_pretrained("base/scheduler")

    def differences():
        diffusers_parity.main(["base", "--steps", "5"])
        found = numbers("5 steps: largest difference #", capsys.readouterr().out)
        assert len(found) == 2
        return [difference for (difference,) in found]

    return differences


def test_both_samplers_agree_with_diffusers(differences):
    assert max(differences()) < 1e-4


def test_other_noise_shows_as_a_difference(differences, monkeypatch):
    monkeypatch.setattr(diffusers_parity, "our_first_noise", lambda shape: torch.ones(2, *shape))
    assert min(differences()) > 0.1
