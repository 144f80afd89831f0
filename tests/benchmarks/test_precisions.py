import re
from types import SimpleNamespace

import pytest
import torch

from benchmarks import precisions
from tests.benchmarks.output import table


def test_each_job_runs_in_its_precision_and_only_the_timed_steps_count(monkeypatch, capsys):
    tiny = {"recipe": "tiny", "image_size": 8}
    monkeypatch.setattr(precisions, "JOBS", {name: job | tiny for name, job in precisions.JOBS.items()})
    row_times = iter([0, 50, 50.25, 51, 99] * 2)  # two steps settle, two are timed, and one saves
    monkeypatch.setattr(precisions, "time", SimpleNamespace(perf_counter=lambda: next(row_times)))
    dtypes = []

    def note_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes.append(output.dtype)

    flags = "--device cpu --settling-steps 2 --timed-steps 2 --batch-size 4"
    with torch.nn.modules.module.register_module_forward_hook(note_dtype):
        precisions.main(["Default, (fp32|bf16)$", *flags.split()])
    rows = table(capsys.readouterr().out)
    assert list(rows) == ["Default, fp32", "Default, bf16"]
    assert list(dict.fromkeys(dtypes)) == [torch.float32, torch.bfloat16]
    for row in rows.values():
        assert (row["Batch"], row["ms a step"], row["Images/s"], row["Peak GiB"]) == ("4", "500", "8", "-")


def test_without_a_gpu_it_names_the_flag(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        precisions.main([])
    assert re.search("no GPU.*--device cpu", capsys.readouterr().err)
