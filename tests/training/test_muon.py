import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from benchmarks.rehearsal import as_if_on_a_gpu
from ddpm_trainer.training import newton_schulz
from ddpm_trainer.training.muon import Muon, hidden_matrices
from ddpm_trainer.training.newton_schulz import _iterate, orthogonalise, orthogonalise_together


@pytest.mark.parametrize("shape", [(3, 16, 40), (3, 40, 16), (3, 16, 28)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    torch.manual_seed(0)
    matrices = 1e-4 * torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalise(matrices) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(values, diagonal.diag_embed(), atol=1e-4, rtol=0)
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25


@pytest.mark.parametrize("rank", [1, 5, 32])
def test_the_short_cut_for_long_matrices_agrees_with_the_plain_iteration_in_fp64(rank):
    torch.manual_seed(0)
    matrices = torch.randn(4, 32, rank) * torch.logspace(0, -4, rank) @ torch.randn(4, rank, 288)
    exact = _iterate(matrices.double() / torch.linalg.matrix_norm(matrices.double(), keepdim=True))
    assert (orthogonalise(matrices) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("allowance", [0, 10**5, 10**10], ids=["apart", "some together", "one batch"])
def test_padding_stacks_into_shared_batches_changes_only_rounding(allowance, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_OPERATIONS_WORTH_A_BATCH", allowance)
    monkeypatch.setattr(newton_schulz, "_plan_batches", newton_schulz._plan_batches.__wrapped__)
    torch.manual_seed(0)
    stacks = [torch.randn(shape).double() for shape in [(2, 8, 72), (1, 24, 8), (3, 16, 16), (1, 3, 16), (2, 16, 24)]]
    expected = [(1 + index) * orthogonalise(stack) for index, stack in enumerate(stacks)]
    with as_if_on_a_gpu():
        orthogonalise_together(stacks, [1, 2, 3, 4, 5])
    torch.testing.assert_close(stacks, expected)


@pytest.mark.parametrize("place", [nullcontext, as_if_on_a_gpu])
def test_in_bf16_small_and_large_matrices_both_come_out_right(place, monkeypatch):
    monkeypatch.setattr(newton_schulz, "has_native_bf16", lambda _: True)
    torch.manual_seed(0)
    stacks = [1e-6 * torch.randn(2, 8, 72), 1e3 * torch.randn(1, 24, 8)]
    expected = [orthogonalise(stack) for stack in stacks]
    with place():
        orthogonalise_together(stacks, [1, 1], "bf16")
    for found, exact in zip(stacks, expected, strict=True):
        assert found.dtype == torch.float32 and 1e-3 < (found - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize("place", [nullcontext, as_if_on_a_gpu])
@pytest.mark.parametrize(("fused", "layout"), [(False, torch.contiguous_format), (True, torch.channels_last)])
def test_matrices_follow_torchs_muon_and_the_rest_its_adamw(fused, layout, place):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 8), nn.Conv2d(4, 8, 2), nn.Conv2d(4, 8, 2), nn.Linear(8, 2))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    ours.to(memory_format=layout)
    for layer in theirs[1:3]:
        layer.weight = nn.Parameter(layer.weight.flatten(1))
    matrices = [layer.weight for layer in theirs[1:3]]
    rest = [parameter for parameter in theirs.parameters() if all(parameter is not matrix for matrix in matrices)]
    optimizers = [
        Muon([{"params": list(ours.parameters())}], hidden_matrices(ours), 0.01, (0.9, 0.99), 0.1, fused=fused),
        torch.optim.Muon(matrices, 0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            with place():
                optimizer.step()
    for one, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        tolerance = 0.05 if one.ndim == 4 else 1e-5  # theirs works in bf16
        assert (one.flatten() - other.flatten()).norm() <= tolerance * (one - first).norm()
