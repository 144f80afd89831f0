"""Which milestones `--keep` removes, and which outlive it."""

import math

from ddpm_trainer.storage.checkpoints import RunMetadata
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.storage.run_folder import RunFolder

RANKED_MEASURES = {"val/frechet": "Frechet distance", "val/loss": "held-out loss"}
"""The log's keys by which milestones are ranked, with their titles. The first that a run has decides which is best."""


def note_best(metadata: RunMetadata, row: Row, milestone: int) -> None:
    """Remember this milestone for each measure in which its row is the lowest so far."""
    for key in RANKED_MEASURES:
        if row.get(key) is not None:
            metadata.best[key] = min(metadata.best.get(key, [math.inf]), [row[key], milestone])


def prune(folder: RunFolder, metadata: RunMetadata, keep: int, *, keep_best: bool) -> None:
    """Remove all but the last `keep` of the run's own milestones. Call this only after a good save."""
    best = next((metadata.best[key][1] for key in RANKED_MEASURES if key in metadata.best), None)
    for number, path in folder.milestones().items():
        is_old = metadata.first_own_milestone <= number <= metadata.milestone - keep
        if not is_old or (keep_best and number == best):
            continue
        if number == metadata.guide:
            path.replace(folder.guide)
        else:
            path.unlink(missing_ok=True)
