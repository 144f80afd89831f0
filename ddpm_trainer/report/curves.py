"""A bounded summary of metrics.jsonl, at any length of run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

Row = dict[str, Any]

_POINTS, _ROWS_PER_POINT = 250, 40
_NOTABLE_RISE = 1.02


class Curves(NamedTuple):
    training: list[Row]
    """Means of stretches of rows."""
    validation: list[Row]
    """Every milestone's row."""


def read_curves(path: Path) -> Curves:
    """The log is cut into equal stretches of bytes, and only the start of each is parsed."""
    if not path.exists() or not path.stat().st_size:
        return Curves([], [])
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as log:
        starts = sorted({log.rfind(b"\n", 0, len(log) * point // _POINTS) + 1 for point in range(_POINTS)})
        bounds = zip(starts, [*starts[1:], len(log)], strict=True)
        stretches = [list(_rows(log, begin, end, _ROWS_PER_POINT)) for begin, end in bounds]
        validation: list[Row] = []
        place = 0
        while (place := log.find(b'"val/', place)) >= 0:
            validation += _rows(log, log.rfind(b"\n", 0, place) + 1, len(log), 1)
            place = log.tell()
    return Curves([_mean(rows) for rows in stretches if rows], validation)


def _rows(log: mmap, begin: int, end: int, most: int) -> Iterator[Row]:
    log.seek(begin)
    for _ in range(most):
        if log.tell() < end:
            with suppress(ValueError):  # the last row may be half written
                yield json.loads(log.readline())


def _mean(rows: list[Row]) -> Row:
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return {name: fmean(row[name] for row in rows if row.get(name) is not None) for name in names}


def overfitting_warning(curves: Curves) -> str | None:
    scored = [row for row in curves.validation if row.get("val/loss") is not None]
    # A decayed rate lowers the loss, so the end of a run is no measure for its extension, where the rate is back up.
    comparable = (row for row in scored if 2 * row.get("lr", 0) >= scored[-1].get("lr", 0))
    best = min(comparable, key=lambda row: row["val/loss"], default=None)
    if best is None or scored[-1]["val/loss"] - best["val/loss"] <= (_NOTABLE_RISE - 1) * abs(best["val/loss"]):
        return None
    return (
        f"The held-out loss has turned up, from {best['val/loss']:.4g} at step {best['step']} to "
        f"{scored[-1]['val/loss']:.4g}. The model may be memorising its images: try more data, --flip or --dropout."
    )
