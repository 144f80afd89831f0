"""Averages of another length than the tracked one, mixed afterwards (Karras et al., 2023, arXiv 2312.02696, section 3).

An average is a weighting of the updates 1..T. Its *profile* here is cumulative: entry t is the weight on updates up
to t, so it rises from 0 at t = 0 to 1 at t = T. The live weights of update t have a profile that jumps there.
"""

from collections.abc import Sequence

import numpy as np

_POINTS = 4096


def power_for(length: float) -> float:
    """The power whose weighting t^power has a deviation of `length` times the run. The paper's algorithm 2."""
    return float(np.roots([1, 7, 16 - length**-2, 12 - length**-2]).real.max())


def log_decays(first: int, last: int, power: float, ceiling: float) -> np.ndarray:
    """Of the updates after `first`, up to `last`, as `PowerEma` takes them."""
    decays = np.minimum(ceiling, (1 - 1 / np.arange(first + 1, last + 1)) ** (power + 1))
    return np.log(np.maximum(decays, 1e-300))


def fit_factors(saves: Sequence[int], decays: np.ndarray, length: float) -> tuple[np.ndarray, float]:
    """[len(saves), 2] factors on each save's live and averaged weights, and the error that is expected to remain.

    The paper fits weightings. This fits their cumulative sums, which is the least squared error if the weights take a
    random walk, and which can use live weights too. The error is relative to that of the last live weights.
    """
    total = len(decays)
    times = np.unique(np.linspace(0, total, _POINTS, endpoint=False).astype(int))
    sums = np.concatenate([[0], decays.cumsum()])
    profiles = np.stack(
        [each for save in saves for each in (times >= save, np.exp(sums[save] - sums[np.minimum(times, save)]))], axis=1
    )
    target = (times / total) ** (power_for(length) + 1)
    # The factors must sum to 1, so one takes what the others leave: that of the last live weights, whose profile is 0.
    factors = np.linalg.lstsq(profiles, target, rcond=1e-6)[0]
    factors[-2] += 1 - factors.sum()
    error = np.linalg.norm(profiles @ factors - target) / max(float(np.linalg.norm(target)), 1e-12)
    return factors.reshape(-1, 2), float(error)
