"""Objectives: which noise levels a network trains on, what it is shown, and what it must output.

Shapes and notation are those of process.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.config.objectives import ObjectiveOptions, Prediction
from ddpm_trainer.core.randomness import normal_quantile
from ddpm_trainer.diffusion.process import Denoiser, alpha_bars, alpha_sigma, clean_from, noisy_std

Predictor = Callable[[Tensor, Tensor], Tensor]
"""(noisy images, half log-SNRs) -> a prediction of the objective's target. Any condition is bound in beforehand."""

QUANTILE_MARGIN = 2**-23
"""How far to keep from a quantile of 0 or 1, which is an infinite noise level."""

SPACING_POWER = 1.5
"""In flow matching, alpha grows as this power of the sampler's progress."""

_TIME_RANGE = 1000  # that of DDPM's timesteps, which the networks' time features resolve


class Objective(nn.Module, ABC):
    """What a network learns. Every target is a mix of the clean image and the noise."""

    @abstractmethod
    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        """Return the noise level at each quantile in (0, 1) of the training distribution, from the most noise."""

    @abstractmethod
    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """Return the level at which each step begins, rising strictly, and then +inf. Only flow has a `final_noise`."""

    @abstractmethod
    def precondition(self, noisy: Tensor, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the network is shown: the scaled images, and a time of about 0..1000."""

    @abstractmethod
    def target_mix(self, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        """Return (a, b) such that the network should output a * clean + b * epsilon."""

    def target(self, clean: Tensor, epsilon: Tensor, half_logsnr: Tensor) -> Tensor:
        """Return what the network should output."""
        a, b = self.target_mix(half_logsnr)
        return a * clean + b * epsilon

    def weight(self, half_logsnr: Tensor) -> Tensor:
        """Return [n] factors on the target's error."""
        return torch.ones_like(half_logsnr)

    def errors(
        self, prediction: Tensor, clean: Tensor, epsilon: Tensor, half_logsnr: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Return the mean error of each example's prediction of the target, [n], before the weight.

        A `mask` is [n, 1, height, width] at the images' size or a multiple of it, and weighs each position.
        """
        difference = prediction - self.target(clean, epsilon, half_logsnr)
        penalty = self._penalty(difference, clean, half_logsnr)
        if mask is not None:
            penalty = penalty * F.adaptive_avg_pool2d(mask, (clean.shape[2], clean.shape[3]))
        return penalty.flatten(1).mean(1)

    def at_size(self, image_size: tuple[int, int] | None) -> "Objective":
        """Return the objective for sampling at another size than the model's own, if its levels depend on that."""
        return self

    def _penalty(self, difference: Tensor, clean: Tensor, half_logsnr: Tensor) -> Tensor:
        """Return the cost of each value by which a prediction differs from its target."""
        return difference.square()

    def denoiser(self, predict: Predictor) -> Denoiser:
        """Return the estimate of the clean images that follows from a prediction of the target."""

        def denoise(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
            prediction = predict(noisy, half_logsnr).to(noisy.dtype)
            return clean_from(prediction, self.target_mix(half_logsnr), noisy, half_logsnr)

        return denoise


class Flow(Objective):
    """Rectified flow with logit-normal times (Esser et al., 2024, arXiv 2403.03206, equations 13, 19 and 23).

    Time is sigma, so a logit-normal time is a normal half log-SNR, and the shift is a constant offset.
    """

    _MEAN, _STD = 0.6, 1.2
    _HUBER_FADES_FROM = 4  # sigma / alpha

    def __init__(self, spec: ObjectiveOptions) -> None:
        super().__init__()
        self._spec = spec
        self._offset = -math.log(spec.noise_shift)

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        return self._MEAN + self._STD * normal_quantile(quantile) + self._offset

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """Return levels whose last is at a sigma of `final_noise`, or of 1 / steps before the shift if that is more.

        The first steps are the shortest: a photograph's overall colour is decided while alpha is a few percent.
        """
        progress = torch.linspace(0, 1, steps, dtype=torch.float64) ** SPACING_POWER
        unshifted_final = final_noise / (final_noise + (1 - final_noise) * math.exp(-self._offset))
        alphas = progress * (1 - max(unshifted_final, 1 / steps))
        return [*(alphas.logit() + self._offset).tolist(), math.inf]

    def precondition(self, noisy: Tensor, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        return noisy, _TIME_RANGE * (-half_logsnr).sigmoid()

    def target_mix(self, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(half_logsnr).reshape(-1, 1, 1, 1)
        return -one, one  # the velocity, d noisy / d sigma

    def target(self, clean: Tensor, epsilon: Tensor, half_logsnr: Tensor) -> Tensor:
        return epsilon - clean  # that mix, without its products by one

    def _penalty(self, difference: Tensor, clean: Tensor, half_logsnr: Tensor) -> Tensor:
        alpha, sigma = alpha_sigma(half_logsnr)
        if self._spec.clamp_loss:
            # A pixel at the end of its range is then matched exactly by any estimate beyond it. The gradient passes
            # as if nothing were clamped, so the optimum is still the mean, and a wrong estimate can come back.
            estimate = (clean - sigma * difference).detach()
            difference = difference + (estimate - estimate.clamp(-1, 1)) / sigma
        squared = difference.square()
        if not self._spec.huber_delta:
            return squared
        # Pseudo-Huber, 2 d (sqrt(e^2 + d^2) - d), favours the likeliest value over the mean. At low noise that
        # removes grain. At high noise it would lose the rarer kinds of image, so d grows without bound there.
        delta = self._spec.huber_delta * (1 + (sigma / (self._HUBER_FADES_FROM * alpha)) ** 2)
        return 2 * squared / (1 + (1 + squared / delta**2).sqrt())


class CleanFlow(Flow):
    """Flow matching by a network that outputs the clean image (JiT: Li and He, 2025, arXiv 2511.13720).

    The loss is still the velocity's, (output - clean)^2 / sigma^2, with a floor under sigma.
    """

    _LEAST_SIGMA = 0.05

    def target_mix(self, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(half_logsnr).reshape(-1, 1, 1, 1)
        return one, torch.zeros_like(one)

    def target(self, clean: Tensor, epsilon: Tensor, half_logsnr: Tensor) -> Tensor:
        return clean

    def _penalty(self, difference: Tensor, clean: Tensor, half_logsnr: Tensor) -> Tensor:
        half_logsnr = half_logsnr.clamp(max=math.log(1 / self._LEAST_SIGMA - 1))
        _, sigma = alpha_sigma(half_logsnr)
        return super()._penalty(-difference / sigma, clean, half_logsnr)  # velocity = (noisy - clean) / sigma


class Ddpm(Objective):
    """Discrete timesteps, drawn uniformly (Ho, Jain and Abbeel, 2020, arXiv 2006.11239, equation 14).

    It takes any table `alpha_bar`, since a pretrained model brings its own.
    """

    half_logsnrs: Tensor
    """[timesteps], falling."""

    def __init__(self, alpha_bar: Tensor, prediction: Prediction, min_snr: float = 0.0) -> None:
        super().__init__()
        self.alpha_bar = alpha_bar
        self.prediction = prediction
        self._min_snr = min_snr
        self.register_buffer("half_logsnrs", (alpha_bar.double().logit() / 2).float(), persistent=False)

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        count = len(self.half_logsnrs)
        return self.half_logsnrs[((1 - quantile) * count).long().clamp(max=count - 1)]

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """Return evenly spaced timesteps from the very last (Lin et al., 2023, arXiv 2305.08891: "trailing").

        The network knows no levels between its timesteps, so more steps than those are not taken.
        """
        count = len(self.half_logsnrs)
        steps = min(steps, count)
        timesteps = [round(count - index * count / steps) - 1 for index in range(steps)]
        return [*self.half_logsnrs[timesteps].tolist(), math.inf]

    def precondition(self, noisy: Tensor, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        midpoints = (self.half_logsnrs[1:] + self.half_logsnrs[:-1]) / 2
        nearest_timestep = (half_logsnr[:, None] <= midpoints).sum(1)
        return noisy / noisy_std(half_logsnr), nearest_timestep.to(noisy.dtype)

    def target_mix(self, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        # The coefficients of the variance-preserving form, whose squares sum to 1.
        vp_alpha, vp_sigma = (coefficient / noisy_std(half_logsnr) for coefficient in alpha_sigma(half_logsnr))
        zero, one = torch.zeros_like(vp_alpha), torch.ones_like(vp_alpha)
        # v is from Salimans and Ho, 2022, arXiv 2202.00512, section 4.
        return {"noise": (zero, one), "clean": (one, zero), "v": (-vp_sigma, vp_alpha)}[self.prediction]

    def weight(self, half_logsnr: Tensor) -> Tensor:
        """Return the factors that weigh the clean image's error by min(SNR, gamma) (Hang et al., arXiv 2303.09556)."""
        if not self._min_snr:
            return super().weight(half_logsnr)
        a, b = self.target_mix(half_logsnr)
        snr = (2 * half_logsnr).exp()
        # With the noisy image fixed, an error e in the clean image is one of (a - b sqrt(SNR)) e in the target.
        return snr.clamp(max=self._min_snr) / (a.flatten() - b.flatten() * snr.sqrt()) ** 2


class Edm(Objective):
    """EDM (Karras et al., 2022, arXiv 2206.00364, table 1).

    Their sigma is exp(-half_logsnr), and their x is noisy / alpha.
    """

    _SIGMA_MAX, _SIGMA_MIN = 80.0, 0.002
    _RHO = 7.0
    _P_MEAN, _P_STD = -1.2, 1.2

    def __init__(self, spec: ObjectiveOptions) -> None:
        super().__init__()
        self._sigma_data = spec.data_deviation

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        return self._P_STD * normal_quantile(quantile) - self._P_MEAN

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        ends = (self._SIGMA_MAX ** (1 / self._RHO), self._SIGMA_MIN ** (1 / self._RHO))  # equation 5
        return [*(-self._RHO * torch.linspace(*ends, steps, dtype=torch.float64).log()).tolist(), math.inf]

    def precondition(self, noisy: Tensor, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        c_noise = -half_logsnr / 4  # a range of a few units, which the factor below stretches
        return noisy / self._noisy_std(half_logsnr), _TIME_RANGE / 4 * c_noise

    def target_mix(self, half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mix that equals (clean - c_skip x) / c_out, whose loss weight is 1 (equation 8)."""
        alpha, sigma = alpha_sigma(half_logsnr)
        std = self._noisy_std(half_logsnr)
        return sigma / (self._sigma_data * std), -self._sigma_data * alpha / std

    def _noisy_std(self, half_logsnr: Tensor) -> Tensor:
        alpha, sigma = alpha_sigma(half_logsnr)
        return ((alpha * self._sigma_data) ** 2 + sigma**2).sqrt()


def build_objective(options: ObjectiveOptions) -> Objective:
    match options.objective:
        case "flow":
            return CleanFlow(options) if options.clean_output else Flow(options)
        case "edm":
            return Edm(options)
        case "ddpm":
            alpha_bar = alpha_bars(
                options.noise_schedule, options.timesteps, zero_terminal_snr=options.zero_terminal_snr
            )
            return Ddpm(alpha_bar, options.prediction, options.min_snr)
