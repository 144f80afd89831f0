import pytest
import torch
from torch.distributions import MultivariateNormal

from ddpm_trainer.diffusion.clusters import SMALLEST_CLUSTER
from ddpm_trainer.diffusion.mixture import Mixture
from ddpm_trainer.errors import TrainerError


def fitted(images, components, labels=None, are_copies=lambda images: torch.zeros(len(images), dtype=torch.bool)):
    classes = 0 if labels is None else int(labels.max()) + 1
    labels = torch.full([len(images)], -1) if labels is None else labels
    mixture = Mixture(images[0].numel(), components, classes)
    mixture.fit(lambda places: (images[list(places)], labels[list(places)]), len(images), are_copies)
    return mixture


@pytest.fixture
def blobs():
    """Three far-apart kinds of image, in the shares 1/2, 1/4 and 1/4."""
    torch.manual_seed(0)
    centres = torch.randn(3, 1, 4, 4)
    kinds = torch.tensor([0, 1, 2, 0]).repeat(200)
    return centres[kinds] + 0.1 * torch.randn(800, 1, 4, 4), kinds, centres


@pytest.mark.parametrize("half_logsnr", [-3.0, -1.0, 0.0, 4.0])
def test_the_estimate_is_the_posterior_mean_by_dense_algebra(blobs, half_logsnr):
    mixture = fitted(blobs[0], 3).double()
    half_logsnr = torch.full([5], half_logsnr).double()
    alpha = half_logsnr[0].sigmoid()
    sigma = (-half_logsnr[0]).sigmoid()
    basis = mixture.basis
    eye = torch.eye(16).double()
    covariance = basis * mixture.variances @ basis.T + mixture.rest_variance * (eye - basis @ basis.T)
    means = mixture.mean + mixture.centres @ basis.T
    noisy = alpha * blobs[0][:5].double() + sigma * torch.randn(5, 1, 4, 4)
    noisy_covariance = alpha**2 * covariance + sigma**2 * eye
    flat = noisy.flatten(1)[:, None]
    log_likelihood = MultivariateNormal(alpha * means, noisy_covariance).log_prob(flat)
    posterior = (log_likelihood + mixture.log_weights[-1]).softmax(1)
    clean_by_cluster = means + (flat - alpha * means) @ torch.linalg.solve(noisy_covariance, alpha * covariance)
    clean, centre = mixture(noisy, half_logsnr, None)
    torch.testing.assert_close(clean.flatten(1), (posterior[..., None] * clean_by_cluster).sum(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(centre.flatten(1), posterior @ means, atol=1e-4, rtol=0)


def test_fitting_finds_the_shares_the_spread_and_each_classes_mean(blobs):
    images, kinds, centres = blobs
    mixture = fitted(images, 3, kinds)
    assert mixture.log_weights[-1].softmax(0).tolist() == pytest.approx([0.5, 0.25, 0.25])
    assert [*mixture.variances.tolist(), mixture.rest_variance.item()] == pytest.approx([0.01] * 7, rel=0.3)
    from_pure_noise = mixture(torch.randn(4, 1, 4, 4), torch.full([4], -torch.inf), torch.arange(4))[0]
    torch.testing.assert_close(from_pure_noise, torch.cat([centres, images.mean(0)[None]]), atol=0.05, rtol=0)


@pytest.mark.parametrize(("white", "expected"), [(0.02, 0.02), (0.0, 0.003)])
def test_smooth_detail_that_the_basis_misses_is_not_taken_for_white_noise(white, expected):
    torch.manual_seed(0)
    stripes = 0.3 * (torch.randn(400, 1, 32, 1) + torch.randn(400, 1, 1, 32))  # of rank 63, where the basis has 2
    images = stripes + white**0.5 * torch.randn(400, 1, 32, 32)
    assert fitted(images, 1).rest_variance.item() == pytest.approx(expected, rel=0.03)


def test_images_of_one_row_keep_all_their_rest():
    torch.manual_seed(0)
    assert fitted(0.3 * torch.randn(4000, 1, 1, 64), 1).rest_variance.item() == pytest.approx(0.09, rel=0.03)


def test_at_the_switch_the_widest_spread_in_a_cluster_is_faint():
    torch.manual_seed(0)
    images = 0.01 * torch.randn(4000, 1, 4, 4)
    images[:, 0, 0, 0] = 3 * torch.randn(4000)
    assert float(fitted(images, 1).handover.exp()) ** 2 * 3**2 == pytest.approx(0.4, rel=0.05)


def test_no_centre_stands_for_an_outlier_alone(blobs):
    images = blobs[0][:100].clone()
    images[:3] *= 5
    weights = fitted(images, 25).log_weights[-1].softmax(0)
    assert (100 * weights[weights > 0]).round().min() >= SMALLEST_CLUSTER


def test_equal_images_give_a_finite_mixture_that_returns_them():
    mixture = fitted(torch.full((128, 3, 4, 4), 0.5), 8)
    torch.testing.assert_close(
        mixture(torch.randn(2, 3, 4, 4), torch.zeros(2), None)[0], torch.full((2, 3, 4, 4), 0.5), atol=1e-3, rtol=0
    )


def test_a_centre_that_is_a_copy_gives_its_images_to_the_others(blobs):
    images, _, centres = blobs
    mixture = fitted(images, 3, are_copies=lambda found: (found - centres[1].flatten()).norm(dim=1) < 0.5)
    assert len(mixture.centre_images()) == 2
    assert (mixture.centre_images() - centres[1].flatten()).norm(dim=1).min() > 0.5
    assert mixture.log_weights[-1].exp().sum().item() == pytest.approx(1, rel=0.02)
    with pytest.raises(TrainerError, match="their mean shows one"):
        fitted(images, 3, are_copies=lambda found: torch.ones(len(found), dtype=torch.bool))


def test_the_basis_cannot_rebuild_an_image_that_stands_out():
    torch.manual_seed(0)
    images = 0.1 * torch.randn(200, 1, 16, 16)
    images[7] = torch.randn(1, 16, 16)
    centred = images.flatten(1) - images.flatten(1).mean(0)

    def rebuilt_share(basis):
        return float((centred[7] @ basis).square().sum() / centred[7].square().sum())

    mixture = fitted(images, 8)
    principal = torch.linalg.svd(centred, full_matrices=False).Vh[:16].T
    assert rebuilt_share(mixture.basis) < 0.05 and rebuilt_share(principal) > 0.99

    def count():
        return mixture.count_in_basis(lambda places: (images[list(places)], torch.zeros(len(places))), len(images))

    assert count() == 0
    mixture.basis.copy_(principal)
    assert count() == 1
