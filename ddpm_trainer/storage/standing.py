"""How a run's checkpoints stand: which is best, which copy, which was healthy last, and whose the scores are."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.migrate import migrate_scores

RANKED_MEASURES = {"val/frechet": "Frechet distance", "val/loss": "held-out loss"}
"""The log's keys by which milestones are ranked, with their titles. The first that a run has decides which is best."""

LOWEST_LOSS = "lowest_loss"
"""Kept beside those measures by a run with a critic, whose best milestone may have a slightly higher held-out loss."""

CRITIC_ALLOWANCE = 1.05
"""The factor by which a critic's run may raise its held-out loss with no overfitting. Up to 1.03 has been seen.

In mid-run the EMA averages over the swings of the game, which blurs the samples and so lowers a squared error. As the
learning rate decays, the samples sharpen and that loss goes back up.
"""

COPYING_SHARE = 0.04
"""A model copies if this share of its samples do. The aim is under 5%, and the rest allows for chance."""

Shares = Mapping[int, float]
"""The share of copies at each milestone that was checked, by its number."""

LONGEST_SPIKE = 2
"""The most bad steps in a row that are put down to their batches, and not to the weights."""
STEERING_KEYS = ("lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs", "clip_grad")
"""The settings that decide how far an update moves the weights."""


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


def find_best(files: RunFolder, best: Mapping[str, Sequence[float]], guide: int | None) -> Best | None:
    """Return the best milestone, from a checkpoint's best [value, milestone] by measure and its guide's number."""
    for measure in RANKED_MEASURES:
        if measure in best:
            value, milestone = best[measure]
            path = files.milestone(int(milestone))
            if not path.exists() and milestone == guide:
                path = files.guide
            return Best(measure, value, int(milestone), path if path.exists() else None)
    return None


def last_share(shares: Shares) -> float | None:
    return shares[max(shares)] if shares else None


def is_copying(shares: Shares) -> bool:
    return (last_share(shares) or 0) >= COPYING_SHARE


def worth_keeping(shares: Shares) -> set[int]:
    """Return the last milestone that does not copy, and in case a closer look says otherwise the last with no copy."""
    clean = [number for number, share in shares.items() if share < COPYING_SHARE]
    return {max(numbers) for numbers in (clean, [number for number in clean if not shares[number]]) if numbers}


def not_seen_to_copy(files: RunFolder, shares: Shares, last: int, guide: int) -> dict[int, Path]:
    """Return the milestones up to number `last` that are still there and were not seen to copy, the latest first."""
    paths = ({guide: files.guide} if guide and files.guide.exists() else {}) | files.milestones()
    numbers = [number for number in paths if number <= last and shares.get(number, 0) < COPYING_SHARE]
    return {number: paths[number] for number in sorted(numbers, reverse=True)}


def last_before_copying(files: RunFolder, shares: Shares, guide: int) -> Path | None:
    """Return the latest milestone that was checked, does not copy, and is still there."""
    paths = not_seen_to_copy(files, shares, max(shares), guide)
    return next((path for number, path in paths.items() if number in shares), None)


def weights_id(step: int, record: Mapping[str, Any]) -> str:
    """Return a name for a checkpoint's weights, from its `run` entry. No two ways to a step take the very same time."""
    return hash_of_bytes([f"{record['id']}/{step}/{record['seconds']!r}".encode()], digits=12)


def read_scores(files: RunFolder) -> dict[str, Any]:
    return migrate_scores(read_json(files.scores))


def are_of(scores: Mapping[str, Any], step: int, record: Mapping[str, Any]) -> bool:
    """Return whether scores are of a checkpoint. Those that name no weights are, if its run has never gone back."""
    if scores.get("step") != step:
        return False
    return scores["weights_id"] == weights_id(step, record) if scores["weights_id"] else record["origin"] is None


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, or an empty one if there is no such thing."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


@dataclass(frozen=True)
class Divergence:
    """diverged.json: the note that a diverged launch leaves, which sends the next one back to a healthy checkpoint."""

    step: int
    healthy: str | None
    """The name of the last healthy checkpoint, or None if there is none."""
    steering: FlatSettings
    """The values that it diverged with, which the next launch does not inherit."""


def write_divergence(path: Path, step: int, healthy: str | None, config: RunConfig) -> None:
    steering = {key: value for key, value in config.stored().items() if key in STEERING_KEYS}
    with atomic_write(path) as file:
        file.write(json.dumps(asdict(Divergence(step, healthy, steering))).encode() + b"\n")


def read_divergence(path: Path) -> Divergence | None:
    """Return the note, or None if there is none. A file of that name with anything else in it is not one."""
    try:
        note = json.loads(path.read_bytes())
        return Divergence(int(note["step"]), note["healthy"] and Path(note["healthy"]).name, dict(note["steering"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
