import torch

from ddpm_trainer.diffusion.process import add_noise
from ddpm_trainer.diffusion.regression import Positions, Regression


def test_on_gaussian_data_the_estimate_is_the_posterior_mean_with_and_without_an_input():
    torch.manual_seed(0)
    count = 200_000
    inputs = torch.cat([torch.randn(count, 2), torch.ones(count, 1)], dim=1)
    weights, mixing = torch.randn(3, 3), 0.3 * torch.randn(3, 3)
    clean = inputs @ weights.T + torch.randn(count, 3) @ mixing.T
    regression = Regression(3, 3)
    regression.fit([Positions(inputs, clean, torch.ones(count, dtype=torch.bool))])
    torch.testing.assert_close(regression.weights.data, weights, atol=0.01, rtol=0)

    def as_image(rows):
        return rows.T[None, :, None]

    level = torch.tensor([0.4])
    noisy = add_noise(as_image(clean), torch.randn(1, 3, 1, count), level)
    for has_input in (0, 1):
        known = torch.full((1, 1, 1, count), float(has_input))
        mean, surprise = regression(noisy, level, as_image(inputs) * known, known)
        # For Gaussians, the posterior mean is the least-squares fit to all that is seen.
        seen = torch.cat([noisy[0, :, 0].T, inputs if has_input else inputs[:, 2:]], dim=1)
        best = seen @ torch.linalg.lstsq(seen, clean).solution
        assert (mean - as_image(best)).square().mean().sqrt() < 0.01
        assert 0.1 < surprise.std() < 1
        assert not regression(noisy, torch.tensor([-torch.inf]), as_image(inputs) * known, known).surprise.any()

        spread = (-level).sigmoid() * regression.with_posterior_spread(torch.randn_like(noisy), level, known)
        torch.testing.assert_close(spread[0, :, 0].cov(), (clean - best).T.cov(), atol=0.005, rtol=0.03)
