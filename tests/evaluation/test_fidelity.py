import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from ddpm_trainer.evaluation.fidelity import psnr, ssim


def test_psnr_is_that_of_each_image_and_finite_for_a_perfect_one():
    truth = np.full((2, 4, 4, 3), 100, np.uint8)
    outputs = truth + np.array([10, 0], np.uint8)[:, None, None, None]
    assert psnr(outputs, truth).tolist() == pytest.approx([28.1308, 58.9226], abs=1e-4)


def test_ssim_follows_the_papers_formula_under_scipys_filter():
    random = np.random.default_rng(0)
    truth = random.integers(0, 200, (1, 20, 24, 3)).astype(np.uint8)
    outputs = (truth // 2 + random.integers(0, 99, truth.shape)).astype(np.uint8)
    x, y = outputs[0].astype(float), truth[0].astype(float)

    def mean(values):
        return gaussian_filter(values, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    mx, my = mean(x), mean(y)
    numerator = (2 * mx * my + 6.5025) * (2 * (mean(x * y) - mx * my) + 58.5225)
    denominator = (mx**2 + my**2 + 6.5025) * (mean(x * x) - mx**2 + mean(y * y) - my**2 + 58.5225)
    assert ssim(outputs, truth).item() == pytest.approx((numerator / denominator).mean())
    assert ssim(truth, truth).item() == pytest.approx(1)
