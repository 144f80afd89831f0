"""The built-in model: a network and an objective, behind the same door as a user's own module."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.section import Values
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, normal, uniform
from ddpm_trainer.diffusion.mixture import Mixture
from ddpm_trainer.diffusion.objectives import Network, Objective
from ddpm_trainer.diffusion.process import alpha_sigma
from ddpm_trainer.models.sampling import SampleRequest, draw, plan_samples

_NOISE_SLICES = 8
_EDGE = 2**-23  # a quantile of exactly 0 or 1 is an infinite level


class DiffusionModel(nn.Module):
    """Only `sample` is public. `settings` are resolved, and describe the model well enough to build it again."""

    takes_prompts = False

    def __init__(
        self, network: nn.Module, objective: Objective, settings: Values, mixture: Mixture | None = None
    ) -> None:
        super().__init__()
        self.network, self.objective, self.settings, self.mixture = network, objective, settings, mixture
        self.saves_frozen_weights = True

    def sample(
        self,
        batch_size: int = 1,
        *,
        seed: int = 0,
        label: str | int | None = None,
        prompt: str | None = None,
        sampler: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """[batch_size, channels, height, width] in 0..1, on the CPU. Image i depends on the seed and i alone."""
        options = {"sampler": sampler, "sample_steps": steps, "guidance": guidance}
        labels, prompts = [] if label is None else [str(label)], [] if prompt is None else [prompt]
        return draw(self, plan_samples(self, batch_size, seed, options, labels, prompts))

    def _sample_grid(self, count: int, seed: int) -> tuple[Tensor, int | None]:
        drawing: SampleRequest = plan_samples(self, count, seed, prompts=self.settings.get("preview_prompts", ()))
        drawing = drawing.in_rows()
        evenly = -(-drawing.count // max(1, drawing.count // drawing.group))  # so that no group is mostly padding
        return draw(self, replace(drawing, group=evenly)), drawing.columns

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        return {"loss": losses.mean()} | ({} if self.training else _by_noise(losses, batch))

    def losses(self, batch: Batch) -> Tensor:
        """[n]. Every random draw comes from the example's key, so none depends on how the step was split."""
        clean = self.encode(batch.images, batch.keys)
        # Each position has its own slice of the levels, which lowers the variance (Kingma et al., arXiv 2107.00630).
        quantile = (batch.positions + uniform(batch.keys, Purpose.LEVEL)) / batch.global_size
        quantile = self._share_of_mixture + (1 - self._share_of_mixture) * quantile
        level = self.objective.training_half_logsnr(quantile.clamp(_EDGE, 1 - _EDGE))
        epsilon = normal(batch.keys, Purpose.NOISE, clean.shape[1:])
        hidden = uniform(batch.keys, Purpose.DROP_CONDITION) < self.settings["condition_dropout"]
        network = self.conditioned(batch.labels, batch.captions, hidden)
        return self.objective.weight(level) * self.objective.errors(network, clean, epsilon, level)

    @cached_property
    def _share_of_mixture(self) -> float:
        """Of the objective's training levels, those that are left to the mixture."""
        if not self.mixture or not self.settings["mixture_first"]:
            return 0.0
        levels = self.objective.training_half_logsnr(torch.linspace(_EDGE, 1 - _EDGE, 1024, device=self.device))
        return float((levels < self.mixture.handover).float().mean())

    def conditioned(self, labels: Tensor, captions: Sequence[str], hidden: Tensor) -> Network:
        """The network with its condition bound in. A label of -1, like a hidden one, means any class."""
        shown = torch.where(hidden | (labels < 0), len(self.classes), labels) if self.classes else None
        return lambda noisy, level: self._predict(noisy, level, shown)

    def _predict(self, noisy: Tensor, level: Tensor, labels: Tensor | None) -> Tensor:
        images, time = self.objective.network_inputs(noisy, level)
        if self.mixture is None:
            return self.network(images, time, labels)
        clean, centre = self.mixture(noisy, level, labels)
        (signal, noise), (a, b) = alpha_sigma(level), self.objective.target_mix(level)
        epsilon = (noisy - signal * clean) / noise
        guess = a * clean + b * epsilon
        wanted = (level >= self.mixture.handover) | (not self.settings["mixture_first"])
        if not self.training and not wanted.any():
            return guess
        # The velocity stands in for the noisy image: it shows what the mixture cannot explain, at a steady scale.
        correction = self.network(torch.cat([epsilon - clean, clean, centre], 1), time, labels)
        return torch.addcmul(guess, wanted.reshape(-1, 1, 1, 1).to(guess.dtype), correction)

    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        """From pixels in -1..1 to the space in which noise is added."""
        return images

    def decode(self, clean: Tensor) -> Tensor:
        return clean

    @property
    def shape(self) -> tuple[int, ...]:
        return self.settings["channels"], *self.settings["image_size"]

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def classes(self) -> Sequence[str]:
        return self.settings.get("classes", ())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        """What can train, by the name of its parameter group."""
        yield "model", self.network

    def compile(self, *arguments: Any, **options: Any) -> None:
        """Only the network: it has all of the work, and none of the integer hashing or the strings."""
        self.network.compile(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        state = super().state_dict(*arguments, **options)
        if self.saves_frozen_weights:
            return state
        return {name: state[name] for name, parameter in self.named_parameters() if parameter.requires_grad}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return super().load_state_dict(state_dict, strict and self.saves_frozen_weights, assign)


def _by_noise(losses: Tensor, batch: Batch) -> dict[str, Tensor]:
    """For slices of the levels, the noisiest first. Averaged over a step's examples, each is its slice's mean loss."""
    count = min(_NOISE_SLICES, batch.global_size)
    slices = torch.arange(batch.global_size, device=losses.device) * count // batch.global_size
    weights = batch.global_size / slices.bincount()
    return {
        f"loss_by_noise/{n + 1}": weights[n] * (losses * (slices[batch.positions] == n)).mean() for n in range(count)
    }
