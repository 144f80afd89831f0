import numpy as np
import pytest
import scipy.linalg
import torch
from torch_fidelity.metric_kid import kid_features_to_metric

from ddpm_trainer.evaluation.metrics import compare, frechet_distance, kernel_distance


def cloud(count, seed, dimensions=6):
    return torch.randn(count, dimensions, generator=torch.Generator().manual_seed(seed))


def test_the_frechet_distance_is_the_formula_with_a_matrix_root():
    x, y = cloud(200, 0) @ cloud(6, 1), cloud(90, 2) + 1
    a = np.cov(x.numpy().T)
    b = np.cov(y.numpy().T)
    expected = (x.mean(0) - y.mean(0)).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(x, y) == pytest.approx(expected.item(), rel=1e-5)


def test_a_set_is_at_zero_from_itself_with_fewer_images_than_dimensions():
    assert frechet_distance(cloud(10, 0, 384), cloud(10, 0, 384)) < 1e-9


def test_kid_agrees_with_torch_fidelity():
    x, y = cloud(15, 0).double(), cloud(15, 1).double() + 1
    theirs = kid_features_to_metric(x, y, kid_subsets=1, kid_subset_size=15, verbose=False)
    assert kernel_distance(x, y) == (pytest.approx(theirs["kernel_inception_distance_mean"]), None)


def test_kid_is_unbiased_and_its_error_is_the_true_spread():
    estimates, errors = np.array([kernel_distance(cloud(200, seed), cloud(200, 999 - seed)) for seed in range(100)]).T
    assert abs(estimates.mean()) < 0.3 * estimates.std()
    assert errors.mean() == pytest.approx(estimates.std(), rel=0.25)


@pytest.mark.parametrize(
    ("samples", "reference", "precision", "recall"), [("one", "both", 1, 0.5), ("both", "one", 0.5, 1)]
)
def test_a_dropped_mode_costs_recall_and_a_false_one_precision(samples, reference, precision, recall):
    modes = {"both": torch.cat([cloud(300, 0, 2), cloud(300, 1, 2) + 50]), "one": cloud(600, 2, 2)}
    scores = compare(modes[samples], modes[reference])
    assert (scores["precision"], scores["recall"]) == pytest.approx((precision, recall), abs=0.06)


def test_kid_is_finite_and_unbiased_against_a_far_larger_set(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.evaluation.metrics._KID_LARGEST_BLOCK", 25)
    estimate, error = kernel_distance(cloud(101, 0), cloud(1300, 1))
    assert abs(estimate) < 4 * error


def test_the_scores_do_not_depend_on_the_blocks_that_bound_their_memory(monkeypatch):
    first, second = torch.randn(2, 90, 6, generator=torch.Generator().manual_seed(0))
    whole = compare(first, second + 0.8)
    monkeypatch.setattr("ddpm_trainer.evaluation.metrics._ROWS_AT_ONCE", 4)
    monkeypatch.setattr("ddpm_trainer.evaluation.metrics._DISTANCES_AT_ONCE", 700)
    assert compare(first, second + 0.8) == pytest.approx(whole, rel=1e-9)
