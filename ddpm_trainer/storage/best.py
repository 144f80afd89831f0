"""How milestones are ranked, for `info`, `--best` and `--keep-best` alike. It needs no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.storage.layout import RunFiles

RANKED_MEASURES = {"val/frechet": "Frechet distance", "val/loss": "held-out loss"}
"""The log's keys by which milestones are ranked, with their titles. The first that a run has decides which is best."""


class Best(NamedTuple):
    """The milestone with the lowest value of a held-out measure."""

    measure: str
    value: float
    milestone: int
    checkpoint: Path | None
    """None if --keep has removed it."""


def find_best(files: RunFiles, lowest: Mapping[str, Sequence[float]], guide: int | None) -> Best | None:
    """Return the best milestone, from a checkpoint's lowest [value, milestone] by measure and its guide's number."""
    for measure in RANKED_MEASURES:
        if measure in lowest:
            value, milestone = lowest[measure]
            path = files.milestone(int(milestone))
            if not path.exists() and milestone == guide:
                path = files.guide
            return Best(measure, value, int(milestone), path if path.exists() else None)
    return None
