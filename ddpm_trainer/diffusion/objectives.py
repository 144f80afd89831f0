"""Objectives: which levels a network trains on, what it is shown, and what it must output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ddpm_trainer.config.objectives import ObjectiveSettings
from ddpm_trainer.core.randomness import normal_quantile
from ddpm_trainer.diffusion.process import Denoiser, add_noise, alpha_sigma, clean_from, noisy_std
from ddpm_trainer.diffusion.schedules import alpha_bars

Network = Callable[[Tensor, Tensor], Tensor]
"""(noisy images, levels) -> the objective's target. Conditions are bound in beforehand."""


class Objective(nn.Module, ABC):
    @abstractmethod
    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        """The inverse distribution function of the training levels, on (0, 1)."""

    @abstractmethod
    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """The level at which each step begins, rising strictly, and then +inf. Only flow takes a `final_noise`."""

    @abstractmethod
    def network_inputs(self, noisy: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """The scaled image, and a time of about 0..1000."""

    @abstractmethod
    def target_mix(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """(a, b) such that the network should output a * clean + b * epsilon."""

    def weight(self, level: Tensor) -> Tensor:
        """[n] factors on the target's squared error."""
        return torch.ones_like(level)

    def errors(self, network: Network, clean: Tensor, epsilon: Tensor, level: Tensor) -> Tensor:
        """[n] unweighted mean squared errors."""
        a, b = self.target_mix(level)
        noisy = add_noise(clean, epsilon, level)
        difference = network(noisy, level).to(clean.dtype) - (a * clean + b * epsilon)
        return self._penalty(difference, clean, level).flatten(1).mean(1)

    def _penalty(self, difference: Tensor, clean: Tensor, level: Tensor) -> Tensor:
        """For each value by which an output differs from its target."""
        return difference.square()

    def denoiser(self, network: Network) -> Denoiser:
        def denoise(noisy: Tensor, level: Tensor) -> Tensor:
            return clean_from(network(noisy, level).to(noisy.dtype), self.target_mix(level), noisy, level)

        return denoise


class Flow(Objective):
    """Rectified flow with logit-normal times (Esser et al., 2024, arXiv 2403.03206, equations 13, 19 and 23).

    Time is the noise coefficient, so a logit-normal time is a normal level and the shift is a constant offset.
    """

    _LEVEL_MEAN, _LEVEL_DEVIATION = 0.6, 1.2
    _SPACING = 1.5

    def __init__(self, shift: float = 1.0, clamp: bool = False, huber: float = 0.0) -> None:
        super().__init__()
        self._offset, self._clamp, self._huber = -math.log(shift), clamp, huber

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        return self._LEVEL_MEAN + self._LEVEL_DEVIATION * normal_quantile(quantile) + self._offset

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """The last step starts from a time of `final_noise`, or of 1 / steps before the shift if that is more.

        The first steps are the shortest: a photograph's overall colour is decided while the signal is a few percent.
        """
        shares = torch.linspace(0, 1, steps, dtype=torch.float64) ** self._SPACING
        unshifted = final_noise / (final_noise + (1 - final_noise) * math.exp(-self._offset))
        signals = shares * (1 - max(unshifted, 1 / steps))
        return [*(signals.logit() + self._offset).tolist(), math.inf]

    def network_inputs(self, noisy: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        return noisy, 1000 * (-level).sigmoid()

    def target_mix(self, level: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(level).reshape(-1, 1, 1, 1)
        return -one, one  # the velocity, d noisy / d time

    def _penalty(self, difference: Tensor, clean: Tensor, level: Tensor) -> Tensor:
        signal, noise = alpha_sigma(level)
        if self._clamp:
            # A pixel at the end of its range is then matched exactly by any estimate beyond it. The gradient passes
            # as if nothing were clamped, so the optimum is still the mean, and a wrong estimate can come back.
            estimate = (clean - noise * difference).detach()
            difference = difference + (estimate - estimate.clamp(-1, 1)) / noise
        squared = difference.square()
        if not self._huber:
            return squared
        # Pseudo-Huber, 2 d (sqrt(e^2 + d^2) - d), favours the likeliest value over the mean. At low noise that
        # removes grain. At high noise it would lose the rarer kinds of image, so d grows without bound there.
        knee = self._huber * (1 + (noise / (4 * signal)) ** 2)
        return 2 * squared / (1 + (1 + squared / knee**2).sqrt())


class Ddpm(Objective):
    """Discrete timesteps, drawn uniformly (Ho, Jain and Abbeel, 2020, arXiv 2006.11239, equation 14)."""

    levels: Tensor

    def __init__(self, alpha_bar: Tensor, prediction: str, min_snr: float = 0.0) -> None:
        super().__init__()
        self.alpha_bar, self.prediction, self._min_snr = alpha_bar, prediction, min_snr
        self.register_buffer("levels", (alpha_bar.double().logit() / 2).float(), persistent=False)

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        return self.levels[((1 - quantile) * len(self.levels)).long().clamp(max=len(self.levels) - 1)]

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        """Evenly spaced timesteps from the very last (Lin et al., 2023, arXiv 2305.08891: "trailing").

        The network knows no levels between its timesteps, so more steps than those are not taken.
        """
        count = len(self.levels)
        steps = min(steps, count)
        timesteps = [round(count - index * count / steps) - 1 for index in range(steps)]
        return [*self.levels[timesteps].tolist(), math.inf]

    def network_inputs(self, noisy: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        midpoints = (self.levels[1:] + self.levels[:-1]) / 2
        timestep = (level[:, None] <= midpoints).sum(1)  # the nearest one; levels fall as timesteps rise
        return noisy / noisy_std(level), timestep.to(noisy.dtype)

    def target_mix(self, level: Tensor) -> tuple[Tensor, Tensor]:
        alpha, sigma = (coefficient / noisy_std(level) for coefficient in alpha_sigma(level))
        zero, one = torch.zeros_like(alpha), torch.ones_like(alpha)
        # v is from Salimans and Ho, 2022, arXiv 2202.00512, section 4.
        return {"noise": (zero, one), "clean": (one, zero), "v": (-sigma, alpha)}[self.prediction]

    def weight(self, level: Tensor) -> Tensor:
        """Hang et al., 2023, arXiv 2303.09556: the clean image's squared error should weigh min(SNR, gamma)."""
        if not self._min_snr:
            return super().weight(level)
        (a, b), snr = self.target_mix(level), (2 * level).exp()
        # With the noisy image fixed, an error e in the clean image is one of (a - b sqrt(SNR)) e in the target.
        return snr.clamp(max=self._min_snr) / (a.flatten() - b.flatten() * snr.sqrt()) ** 2


class Edm(Objective):
    """Karras et al., 2022, arXiv 2206.00364, table 1. Their sigma is exp(-level), and their x is noisy / signal."""

    _SIGMA_MAX, _SIGMA_MIN, _RHO = 80.0, 0.002, 7.0
    _LOG_SIGMA_MEAN, _LOG_SIGMA_DEVIATION = -1.2, 1.2

    def __init__(self, data_deviation: float = 0.5) -> None:
        super().__init__()
        self._data_deviation = data_deviation

    def training_half_logsnr(self, quantile: Tensor) -> Tensor:
        return self._LOG_SIGMA_DEVIATION * normal_quantile(quantile) - self._LOG_SIGMA_MEAN

    def sampling_half_logsnrs(self, steps: int, final_noise: float = 0.0) -> list[float]:
        ends = (self._SIGMA_MAX ** (1 / self._RHO), self._SIGMA_MIN ** (1 / self._RHO))  # equation 5
        return [*(-self._RHO * torch.linspace(*ends, steps, dtype=torch.float64).log()).tolist(), math.inf]

    def network_inputs(self, noisy: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        # c_noise is log(sigma) / 4; the factor brings it to the range that the networks' time features resolve.
        return noisy / self._deviation(level), 250 * (-level / 4)

    def target_mix(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """(clean - c_skip x) / c_out, whose loss weight is 1 (equation 8)."""
        (signal, noise), total = alpha_sigma(level), self._deviation(level)
        return noise / (self._data_deviation * total), -self._data_deviation * signal / total

    def _deviation(self, level: Tensor) -> Tensor:
        signal, noise = alpha_sigma(level)
        return ((signal * self._data_deviation) ** 2 + noise**2).sqrt()


def build_objective(settings: ObjectiveSettings) -> Objective:
    """From settings that have been completed."""
    values = settings.stored()
    if settings.objective == "flow":
        return Flow(values["noise_shift"], values["clamp_loss"], values["huber_delta"])
    if settings.objective == "edm":
        return Edm(values["data_deviation"])
    alpha_bar = alpha_bars(values["noise_schedule"], values["timesteps"], zero_terminal_snr=values["zero_terminal_snr"])
    return Ddpm(alpha_bar, values["prediction"], values["min_snr"])
