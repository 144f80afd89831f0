"""An EMA of another length than the tracked one, mixed afterwards from a run's checkpoints.

The method is that of Karras et al., 2023, arXiv 2312.02696, section 3. An EMA is a weighting of the updates 1..T.
Its *profile* here is cumulative: entry t is the weight on updates up to t, so it rises from 0 at t = 0 to 1 at t = T.
The live weights of update t have a profile that jumps there.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from torch import Tensor

from ddpm_trainer.config.commands import WeightOptions
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.own_network import NetworkFile
from ddpm_trainer.models.perceptual import without_auxiliaries
from ddpm_trainer.storage.checkpoints import despite_pruning, ema_weights_of, load_weights
from ddpm_trainer.storage.retention import best_milestone
from ddpm_trainer.weights.history import history_of, read_again
from ddpm_trainer.weights.load import LoadedModel, open_model
from ddpm_trainer.weights.places import Whereabouts

_POINTS = 4096  # at which the profiles are compared
_ROUGH_ERROR = 0.5
_SMALLEST_DECAY = 1e-300  # the first update's is 0, which has no logarithm
_RANK_CUTOFF = 1e-6


def open_chosen(source: str, options: WeightOptions, *, is_one_of_several: bool = False) -> LoadedModel:
    """Return the model at a source with its live weights, its tracked EMA, or an EMA of another length.

    If it `is_one_of_several`, a --network may be meant for another.
    """
    if options.best:
        source = str(best_milestone(Path(source).expanduser()))
        say(f"The best milestone is {source}.")
    where = Whereabouts(options.base, options.base_config, options.vae)
    networks = list(map(NetworkFile.named, options.network or ()))
    opened = open_model(source, ema=options.weights == "ema", where=where, networks=networks)
    if networks and opened.model.spec.is_built_in and not is_one_of_several:
        raise TrainerError(f"{opened.location} is not of a network of your own, so --network does not apply.")
    if options.ema_length:
        (weights,) = mix_ema_lengths(opened, [options.ema_length])
        load_weights(opened.model, weights, opened.location)
    return opened


def mix_ema_lengths(opened: LoadedModel, lengths: Sequence[float]) -> list[dict[str, Tensor]]:
    """Return the model's weights with the EMA of each length, as nearly as the checkpoints beside its own allow."""
    return despite_pruning(lambda: _mix(opened, lengths))


def _mix(opened: LoadedModel, lengths: Sequence[float]) -> list[dict[str, Tensor]]:
    saves = [save for save in history_of(opened, "--ema-length") if save.updates]
    if not saves or opened.checkpoint is None:
        raise TrainerError(f"{opened.location} has had no update, so there is nothing to average.")
    counts = [save.updates for save in saves]
    stretches = zip(pairwise([0, *counts]), saves, strict=True)
    decays = np.concatenate([log_decays(first, last, save.ema) for (first, last), save in stretches])
    fits = [fit_factors(counts, decays, length) for length in lengths]

    mixes: list[dict[str, Tensor]] = [{} for _ in lengths]
    for index, save in enumerate(saves):
        checkpoint = opened.checkpoint if save is saves[-1] else read_again(save)  # one at a time, to bound the memory
        for mixed, (factors, _) in zip(mixes, fits, strict=True):
            of_live, of_ema = factors[index].tolist()
            for name, ema in ema_weights_of(checkpoint).items():
                mixed[name] = mixed.get(name, 0) + of_live * checkpoint["model"][name].float() + of_ema * ema

    for length, (_, error) in zip(lengths, fits, strict=True):
        if error > _ROUGH_ERROR:
            warn(
                f"{len(saves)} checkpoint(s) give only a rough average of length {length:g}. It needs more milestones."
            )
    return [without_auxiliaries(opened.checkpoint["model"] | mixed) for mixed in mixes]


def power_for(length: float) -> float:
    """Return the power whose weighting t^power has a std of `length` times the run: the paper's algorithm 2."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


def log_decays(first: int, last: int, spec: UpdateOptions) -> np.ndarray:
    """Return the logarithm of the tracked EMA's decay at each update after `first`, up to `last`."""
    updates = np.arange(first + 1, last + 1)
    decays = np.minimum(spec.ema_decay, (1 - 1 / updates) ** (spec.ema_power + 1))
    return np.log(np.maximum(decays, _SMALLEST_DECAY))


def fit_factors(saves: Sequence[int], decays: np.ndarray, length: float) -> tuple[np.ndarray, float]:
    """Return [len(saves), 2] factors on each save's live and EMA weights, and the error that is expected to remain.

    `saves` are counts of updates, and `decays` the logarithms for all updates. The paper fits weightings. This fits
    their cumulative sums, which is the least squared error if the weights take a random walk, and which can use live
    weights too. The error is relative to that of the last live weights.
    """
    total = len(decays)
    times = np.unique(np.linspace(0, total, _POINTS, endpoint=False).astype(int))
    sums = np.concatenate([[0], decays.cumsum()])
    columns = []
    for save in saves:
        columns.append(times >= save)  # the profile of its live weights
        columns.append(np.exp(sums[save] - sums[np.minimum(times, save)]))  # and that of its EMA
    profiles = np.stack(columns, axis=1)
    target = (times / total) ** (power_for(length) + 1)

    factors = np.linalg.lstsq(profiles, target, rcond=_RANK_CUTOFF)[0]
    # The factors must sum to 1, so one takes what the others leave: that of the last live weights, whose profile is 0.
    factors[-2] += 1 - factors.sum()
    error = np.linalg.norm(profiles @ factors - target) / max(float(np.linalg.norm(target)), 1e-12)
    return factors.reshape(-1, 2), float(error)
