"""A bounded summary of metrics.jsonl, at any length of run."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ddpm_trainer.storage.metrics_log import LogSearch, Row
from ddpm_trainer.storage.standing import COPYING_SHARE, CRITIC_ALLOWANCE, has_critic, is_copying, last_share

_POINTS = 250
_ROWS_PER_POINT = 40
_NOTABLE_RISE = 1.02  # of a later loss over an earlier one
_RECENT_SHARE = 0.25  # of the steps so far


class Curves(NamedTuple):
    """The rows that the report plots."""

    training: list[Row]
    """Means of stretches of rows."""
    validation: list[Row]
    """Every milestone's row."""


def read_curves(path: Path) -> Curves:
    """Summarise the log at `path`, which may be missing or empty."""
    with LogSearch(path) as log:
        return Curves(list(map(_mean, log.stretches(_POINTS, _ROWS_PER_POINT))), log.validated())


def points_of(rows: list[Row], key: str) -> list[tuple[int, float]]:
    """Return (step, value) for each row that has a value for `key`."""
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def _mean(rows: list[Row]) -> Row:
    """Return the mean of each key, over the rows that have a value for it."""
    values_by_name = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if value is not None:
                values_by_name[name].append(value)
    return {name: fmean(values) for name, values in values_by_name.items()}


def copying_warning(curves: Curves) -> str | None:
    """Return a warning if the samples of the last milestone that was checked are often copies."""
    shares = dict(points_of(curves.validation, "val/copies"))
    if not is_copying(shares):
        return None
    clean = [step for step, share in shares.items() if share < COPYING_SHARE]
    earlier = (
        f"The last milestone that does not copy is of step {max(clean):,}." if clean else "Every milestone copies."
    )
    return f"At step {max(shares):,}, {last_share(shares):.0%} of the samples are copies of training images. {earlier}"


def overfitting_warning(curves: Curves, since: int = 0) -> str | None:
    """Return a warning if the last held-out loss is notably above the best after step `since`."""
    scored = [row for row in curves.validation if row.get("val/loss") is not None and row["step"] > since]
    if not scored:
        return None
    last = scored[-1]
    # A decayed rate lowers the loss, so the end of a run is no measure for its extension, where the rate is back up.
    comparable = [row for row in scored if 2 * row.get("lr", 0) >= last.get("lr", 0)]
    if not comparable:
        return None
    best = min(comparable, key=lambda row: row["val/loss"])
    if not _rose(best["val/loss"], last["val/loss"], by=CRITIC_ALLOWANCE if has_critic(last) else _NOTABLE_RISE):
        return None
    if _training_loss_rose(curves, best["step"], last["step"]):
        cause = (
            "So has the training loss. If they stay up, go back to that step's milestone with a lower learning rate."
        )
    else:
        cause = "The model may be memorising its images: sample from that step's milestone. Next time try more data."
    return (
        f"The held-out loss has turned up, from {best['val/loss']:.4g} at step {best['step']} to "
        f"{last['val/loss']:.4g}. {cause}"
    )


def _training_loss_rose(curves: Curves, begin: int, end: int) -> bool:
    """Return whether the loss between two steps was higher than just before them. Memorising would have lowered it."""
    losses = points_of(curves.training, "loss")
    before = [loss for step, loss in losses if (1 - _RECENT_SHARE) * begin < step <= begin]
    between = [loss for step, loss in losses if begin < step <= end]
    return bool(before and between) and _rose(fmean(before), fmean(between))


def _rose(earlier: float, later: float, by: float = _NOTABLE_RISE) -> bool:
    return later - earlier > (by - 1) * abs(earlier)
