"""Labels and captions in metadata.csv and metadata.jsonl, as people and spreadsheets save them."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ddpm_trainer.core.text import decode_text
from ddpm_trainer.data.entries import Columns, Findings, Unusable

METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json")

# The usual names of columns, the best first, as `_plain` spells them.
_FILE_COLUMNS = ("filename", "file", "image", "imagepath", "imagefile", "imagename", "filepath", "path")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "cls", "finelabel")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")

_LINES_BEFORE_A_HEADER = 50
_LONGEST_HEADER = 10_000  # characters
_DELIMITERS = ",;\t|"
_END_PADDING = "\x1a\0"  # DOS's end-of-file mark, and zeros
_INVISIBLE = re.compile(r"[\0\ufeff\u200b]|\x1b\[[0-9;]*m")  # padding, marks and terminal colours
_BETWEEN_JSON_VALUES = re.compile(r"[\s,\ufeff\x1e]*")

_Records = Iterator[tuple[int, dict[str, Any] | str]]
"""Line numbers, each with a record or with what is wrong with it."""


class Annotation(NamedTuple):
    """The label and the caption of one image."""

    label: str | None = None
    caption: str = ""


def pick_column(names: Iterable[str], chosen: str | None, usual: Iterable[str]) -> str | None:
    """Return the column that the user chose, or without a choice the first of the usual ones, if it is in `names`.

    Case and spacing do not matter.
    """
    by_plain_name = {_plain(name): name for name in names}
    candidates = [_plain(chosen)] if chosen else usual
    for candidate in candidates:
        if candidate in by_plain_name:
            return by_plain_name[candidate]
    return None


def _plain(name: str) -> str:
    """Return the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name).lower()


def annotation_of(record: Mapping[str, Any], columns: Columns) -> Annotation:
    """Return the label and the caption in one row of a table, or in one JSON object."""
    label = _cell_text(record, columns.label, LABEL_COLUMNS)
    caption = _cell_text(record, columns.caption, CAPTION_COLUMNS)
    # A column of class numbers with one gap in it comes out of pandas as 3.0.
    label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)
    return Annotation(label or None, caption)


def _cell_text(record: Mapping[str, Any], chosen: str | None, usual: Iterable[str]) -> str:
    """Return the tidied text in the column that `pick_column` finds, or ""."""
    value = record.get(pick_column(record, chosen, usual) or "")
    if isinstance(value, list):  # several captions: the first
        value = value[0] if value else None
    is_nan = value != value
    return "" if value is None or is_nan else tidy(str(value))


def tidy(text: str) -> str:
    """Return the text in NFC, without invisible characters, and with single spaces between its words."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFC", text))
    return " ".join(visible.split())


def match_key(name: str) -> str:
    """Return a key that is equal for the spellings that one file's name has on different systems."""
    return posixpath.normpath(tidy(name).replace("\\", "/"))


def read_metadata(name: str, content: bytes, columns: Columns, findings: Findings) -> dict[str, Annotation]:
    """Return a metadata file's annotations, by the `match_key` of each image, relative to the same root as `name`.

    Whatever cannot be used is recorded in `findings`.
    """
    text = decode_text(content).rstrip(_END_PADDING)
    records = _json_records(text) if ".json" in name.lower() else _csv_records(text)
    folder = posixpath.dirname(name)
    annotations: dict[str, Annotation] = {}
    faults: list[tuple[str, str]] = []
    missing_columns = {chosen for chosen in columns if chosen}
    try:
        for line, record in records:
            where = f"{name}, line {line}"
            if isinstance(record, str):
                faults.append((where, record))
                continue
            file = _cell_text(record, None, _FILE_COLUMNS)
            if not file:
                faults.append((where, "names no file"))
                continue
            missing_columns -= {chosen for chosen in missing_columns if pick_column(record, chosen, ())}
            key = match_key(posixpath.join(folder, file.replace("\\", "/")))
            annotation = annotation_of(record, columns)
            first_annotation = annotations.setdefault(key, annotation)
            if annotation != first_annotation:
                faults.append((where, f"describes {file} again, differently"))
    except Unusable as error:
        faults.append((name, str(error)))

    if annotations:
        faults += [(name, f"has no column {chosen}") for chosen in sorted(missing_columns)]
    if not faults and not any(label or caption for label, caption in annotations.values()):
        faults.append((name, "gives no labels or captions; name them with --label-column or --caption-column"))
    findings.skipped += faults
    return annotations


def _csv_records(text: str) -> _Records:
    """Yield the rows below the header, but for blank ones and repeats of the header."""
    lines = text.split("\n")
    header_line, delimiter, header = _find_header(lines)
    plain_header = list(map(_plain, header))
    body = "\n".join(lines[header_line:])
    rows = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            line = header_line + rows.line_num
            surplus = row[len(header) :]
            if any(cell.strip() for cell in surplus):
                yield line, f"has more cells than the header; put quotes around text with a {delimiter!r} in it"
            elif any(cell.strip() for cell in row) and list(map(_plain, row)) != plain_header:
                yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise Unusable(f"line {header_line + rows.line_num}: {error}") from error


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, counted from 1, its delimiter and its cells.

    It is the first line that, cut at some delimiter, has a column of file names and at least one more.
    """
    for number, line in enumerate(lines[:_LINES_BEFORE_A_HEADER], start=1):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader, [])
            filled_cells = [cell for cell in cells if cell.strip()]
            if len(filled_cells) > 1 and pick_column(cells, None, _FILE_COLUMNS):
                while not cells[-1].strip():
                    cells.pop()
                return number, delimiter, cells
    raise Unusable("has no header row with a file_name column and a label or text column")


def _json_records(text: str) -> _Records:
    """Yield JSON objects, which may be one to a line, spread over several, or in a list.

    After invalid JSON, reading goes on at the next line.
    """
    decoder = json.JSONDecoder(strict=False)
    position = 0
    line = 1
    while (gap := _BETWEEN_JSON_VALUES.match(text, position)) and gap.end() < len(text):
        begin = gap.end()
        line += text.count("\n", position, begin)
        try:
            value, position = decoder.raw_decode(text, begin)
        except (ValueError, RecursionError):
            yield line, "is not valid JSON"
            line_end = text.find("\n", begin)
            position = line_end if line_end >= 0 else len(text)
            continue
        records = value if isinstance(value, list) else [value]
        for record in records:
            yield line, record if isinstance(record, dict) else "is not a JSON object"
        line += text.count("\n", begin, position)
