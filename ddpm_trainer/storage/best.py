"""How milestones are ranked, for `info`, `--best` and `--keep-best` alike. It needs no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.storage.layout import RunFiles

RANKED_MEASURES = {"val/frechet": "Frechet distance", "val/loss": "held-out loss"}
"""The log's keys by which milestones are ranked, with their titles. The first that a run has decides which is best."""

LOWEST_LOSS = "lowest_loss"
"""Kept beside those measures by a run with a critic, whose best milestone may have a slightly higher held-out loss."""

CRITIC_ALLOWANCE = 1.05
"""The factor by which a critic's run may raise its held-out loss with no overfitting. Up to 1.03 has been seen.

In mid-run the EMA averages over the swings of the game, which blurs the samples and so lowers a squared error. As the
learning rate decays, the samples sharpen and that loss goes back up.
"""


def has_critic(row: Mapping[str, object]) -> bool:
    """Return whether a row of the log is from a run with our critic, which logs both of these terms."""
    return "critic_loss" in row and "feature_loss" in row


class Best(NamedTuple):
    """The milestone with the lowest value of a held-out measure."""

    measure: str
    value: float
    milestone: int
    checkpoint: Path | None
    """None if --keep has removed it."""


def find_best(files: RunFiles, best: Mapping[str, Sequence[float]], guide: int | None) -> Best | None:
    """Return the best milestone, from a checkpoint's best [value, milestone] by measure and its guide's number."""
    for measure in RANKED_MEASURES:
        if measure in best:
            value, milestone = best[measure]
            path = files.milestone(int(milestone))
            if not path.exists() and milestone == guide:
                path = files.guide
            return Best(measure, value, int(milestone), path if path.exists() else None)
    return None
