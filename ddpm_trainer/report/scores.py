"""The content of a scores.json as tables, for `evaluate` to print and for the report to show."""

from collections.abc import Iterator, Mapping
from typing import Any

from ddpm_trainer.config.scores import PROTOCOL_TITLES
from ddpm_trainer.config.section import flag
from ddpm_trainer.report.tables import Rows, Table, cell, in_columns, printable

Scores = Mapping[str, Any]

_DIGITS = 5
_IN_TABLES_OF_THEIR_OWN = ("trials", "best_guided", "by_class", "usefulness", "departures")
_OF_A_CLASS = ("samples", "reference_images", "frechet", "kid", "precision", "recall", "copies")
_MOST_CLASS_ROWS = 30
_MOST_CLASS_COLUMNS = 6


def scores_as_text(scores: Scores) -> str:
    parts = [in_columns(main_rows(scores))]
    for table in further_tables(scores):
        parts.append("\n".join([f"{table.title}:", in_columns(table.rows), *map(printable, table.notes)]))
    return "\n\n".join(filter(None, [*parts, standing(scores)]))


def main_rows(scores: Scores) -> Rows:
    return [[key, cell(value, _DIGITS)] for key, value in scores.items() if key not in _IN_TABLES_OF_THEIR_OWN]


def standing(scores: Scores) -> str | None:
    """Return a sentence on whether a score of a protocol can stand beside published ones."""
    if (title := PROTOCOL_TITLES.get(scores.get("protocol", ""))) is None:
        return None
    score = f"{title} is {scores['frechet']:.2f}"
    if departures := scores["departures"]:
        return f"{score}, which does not compare with published figures: {'; '.join(departures)}."
    return f"{score}, by the standard protocol, against {scores['reference_images']:,} real images."


def further_tables(scores: Scores) -> Iterator[Table]:
    if "trials" in scores:
        yield _trials(scores["trials"])
    if "by_class" in scores:
        yield _classes(scores["by_class"], scores.get("usefulness", {}).get("recognised"))
    if "usefulness" in scores:
        yield _usefulness(scores["usefulness"])


def _trials(trials: list[Scores]) -> Table:
    rows = [list(trials[0]), *([cell(value, _DIGITS) for value in trial.values()] for trial in trials)]
    winner = min(trials, key=lambda trial: trial["frechet"])
    flags = [f"{flag(key)} {winner[key]:g}" for key in ("ema_length", "autoguidance") if winner[key] not in (None, 1)]
    notes = [
        "The main scores are of the best trial without autoguidance. A length of - is the checkpoint's own weights.",
        f"The lowest distance is with {' '.join(flags) or 'neither flag'}.",
    ]
    return Table("The search", rows, notes)


def _classes(by_class: Mapping[str, Scores], recognised: Mapping[str, float] | None) -> Table:
    names, notes = list(by_class), ["Compare classes by kid, since frechet is higher for a class with fewer images."]
    if len(names) > _MOST_CLASS_ROWS:
        names = sorted(names, key=lambda name: -by_class[name].get("kid", -1))[:_MOST_CLASS_ROWS]
        notes.append(f"These are the worst {len(names)} of {len(by_class):,} classes, and scores.json has them all.")
    rows = [
        ["class", *_OF_A_CLASS],
        *([name, *(cell(by_class[name].get(key)) for key in _OF_A_CLASS)] for name in names),
    ]
    if recognised:
        column = ["recognised", *(cell(recognised.get(name), 2) for name in names)]
        rows = [[*row, text] for row, text in zip(rows, column, strict=True)]
        notes.append("A sample is recognised if a classifier that was trained on real images gives it its own class.")
    return Table("Scores by class", rows, notes)


def _usefulness(usefulness: Scores) -> Table:
    of_real = usefulness["trained_on"]["real"]
    classes = list(of_real["recall"]) if len(of_real["recall"]) <= _MOST_CLASS_COLUMNS else []
    rows = [["trained on", "images", "balanced accuracy", *(f"recall of {name}" for name in classes)]]
    for name, found in usefulness["trained_on"].items():
        accuracy = f"{found['balanced_accuracy']:.3f} +- {found['deviation']:.3f}"
        rows.append([name, str(found["images"]), accuracy, *(f"{found['recall'][each]:.2f}" for each in classes)])
    low, high = usefulness["gain_interval"]
    verdict = "the samples help" if low > 0 else "the samples do harm" if high < 0 else "that may be chance"
    notes = [
        f"Each row is a classifier on {usefulness['test_images']:,} held-out real images: the mean and the standard "
        f"deviation over {len(of_real['by_seed'])} seeds.",
        f"Adding the samples changes its accuracy by {usefulness['gain']:+.3f} (95% interval {low:+.3f} to "
        f"{high:+.3f}): {verdict}.",
    ]
    return Table("Usefulness", rows, notes)
