"""When a run counts as copying, and which of its milestones do not. It needs no torch."""

from collections.abc import Mapping
from pathlib import Path

from ddpm_trainer.storage.layout import RunFiles

COPYING_SHARE = 0.04
"""A model copies if this share of its samples do. The aim is under 5%, and the rest allows for chance."""

Shares = Mapping[int, float]
"""The share of copies at each milestone that was checked, by its number."""


def last_share(shares: Shares) -> float | None:
    return shares[max(shares)] if shares else None


def is_copying(shares: Shares) -> bool:
    return (last_share(shares) or 0) >= COPYING_SHARE


def worth_keeping(shares: Shares) -> set[int]:
    """Return the last milestone that does not copy, and in case a closer look says otherwise the last with no copy."""
    clean = [number for number, share in shares.items() if share < COPYING_SHARE]
    return {max(numbers) for numbers in (clean, [number for number in clean if not shares[number]]) if numbers}


def not_seen_to_copy(files: RunFiles, shares: Shares, last: int, guide: int) -> dict[int, Path]:
    """Return the milestones up to number `last` that are still there and were not seen to copy, the latest first."""
    paths = ({guide: files.guide} if guide and files.guide.exists() else {}) | files.milestones()
    numbers = [number for number in paths if number <= last and shares.get(number, 0) < COPYING_SHARE]
    return {number: paths[number] for number in sorted(numbers, reverse=True)}


def last_before_copying(files: RunFiles, shares: Shares, guide: int) -> Path | None:
    """Return the latest milestone that was checked, does not copy, and is still there."""
    paths = not_seen_to_copy(files, shares, max(shares), guide)
    return next((path for number, path in paths.items() if number in shares), None)
