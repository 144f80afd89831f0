"""Running out of memory, with a model that pretends to."""

import pytest
import torch

from benchmarks.rehearsal import as_if_on_a_gpu
from ddpm_trainer import Trainer, TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from tests.helpers import Regression, loader


def failing_above(monkeypatch, most, error):
    def forward(model, batch):
        if len(batch.images) > most:
            raise error
        return real(model, batch)

    real = DiffusionModel.forward
    monkeypatch.setattr(DiffusionModel, "forward", forward)


@pytest.mark.parametrize("length", ["--steps 2", "--minutes 0.001"])
def test_out_of_memory_names_a_setting_that_works(tiny, refused, pictures, monkeypatch, length):
    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    failing_above(monkeypatch, 2, torch.OutOfMemoryError("CUDA out of memory."))
    flags = f"--batch-size 10 --out run {length}"
    with as_if_on_a_gpu():
        assert "Give --accumulate 8," in refused(f"train --recipe tiny --data {pictures} {flags} --accumulate 1")
    tiny(f"{flags} --accumulate 8")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_it_never_advises_more_parts_than_there_are_examples(refused, pictures, monkeypatch, error):
    failing_above(monkeypatch, 0, error)
    command = f"train --recipe tiny --data {pictures} --steps 1 --batch-size 3 --accumulate"
    assert "Try --accumulate 3," in refused(f"{command} 2")
    assert "Even the smallest micro-batch" in refused(f"{command} 3")


def test_a_loader_is_told_to_halve_its_batch():
    class Greedy(Regression):
        def forward(self, batch):
            raise MemoryError

    with pytest.raises(TrainerError, match="Halve the loader's batch size and give accumulate=2"):
        Trainer(Greedy(), loader(), out="run", steps=1).train()
