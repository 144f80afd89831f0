"""Tables, as rows of text, for a terminal and for the pages alike."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

Rows = list[list[str]]


class Table(NamedTuple):
    """Rows whose first is the heading, and sentences to read with them."""

    title: str
    rows: Rows
    notes: Sequence[str] = ()


def cell(value: object, digits: int = 4) -> str:
    if isinstance(value, list):
        return ",".join(cell(each, digits) for each in value) or "-"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return "-" if value is None else str(value)


def in_columns(rows: Iterable[Sequence[str]]) -> str:
    """Return rows in columns. An empty row is a blank line."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*filter(None, cells), strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Return the text with any line break or control code of a terminal spelt out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
