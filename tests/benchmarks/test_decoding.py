from unittest import mock

import pytest

from benchmarks import decoding
from ddpm_trainer.data import cache
from tests.benchmarks.output import numbers


def test_each_quality_is_decoded_once_and_each_step_reads_one_batch(monkeypatch, capsys):
    monkeypatch.setattr(decoding, "usable_cores", lambda: 1)
    with mock.patch.object(cache, "write_store", wraps=cache.write_store) as write_store:
        decoding.main(["--photos", "32", "--width", "128", "--qualities", "90", "75", "--steps", "2"])
    output = capsys.readouterr().out
    assert write_store.call_count == 2  # so no first pass was served from the cache, and the training was
    assert numbers("32 of 128x96 at quality #", output) == [[90], [75]]
    comparisons = numbers("ours # images/s, theirs #: # times", output)
    assert len(comparisons) == 4
    for ours, theirs, ratio in comparisons:
        assert ratio == pytest.approx(ours / theirs, rel=0.02, abs=0.06)
    assert numbers("waiting for data, over # batches", output) == [[2]]


def test_a_pass_must_be_whole_batches(capsys):
    with pytest.raises(SystemExit):
        decoding.main(["--photos", "40"])
    assert "multiple of the batch size" in capsys.readouterr().err
