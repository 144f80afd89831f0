"""The text of captions and tables, and a table's rows, as people, spreadsheets and data sets' makers write them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.core.text import REPLACEMENT, UNICODE, UTF8, decode_text, encoding_of, is_utf8
from ddpm_trainer.data.entries import Findings, Unusable
from ddpm_trainer.data.sources.names import pick_column, plain_name

Record = dict[str, Any]
Records = Iterator[tuple[int, Record | str]]
"""Line numbers, each with a record or with what is wrong with it. Columns without names are "1", "2" and so on."""

NamesAnImage = Callable[[object], bool]

_LINES_BEFORE_A_HEADER = 50
_LONGEST_HEADER = 10_000  # characters
_DELIMITERS = ",;\t|"
_SPACES = " "
_BETWEEN_JSON_VALUES = re.compile(r"[\s,\ufeff\x1e]*")
_ITEMS_SAMPLED = 100


class Layout(NamedTuple):
    """How a delimited table is written."""

    lines_above: int
    """The number of lines before the first row."""
    delimiter: str
    header: list[str]


def layout_by_header(text: str, file_columns: Iterable[str], known_delimiter: str | None) -> Layout | None:
    """Return the layout by the first line that, cut at some delimiter, has one of these columns and one more."""
    for number, line in enumerate(_first_lines(text), start=1):
        for delimiter in known_delimiter or _DELIMITERS:
            cells = _cut(line, delimiter)
            filled_cells = [cell for cell in cells if cell.strip()]
            if len(filled_cells) > 1 and pick_column(cells, None, file_columns):
                return Layout(number, delimiter, _without_empty_end(cells))
    return None


def layout_by_content(text: str, names_an_image: NamesAnImage, known_delimiter: str | None) -> Layout | None:
    """Return the layout by the first line that names an image. The line above is the header, if it fits."""
    above = ""
    for number, line in enumerate(_first_lines(text)):
        for delimiter in known_delimiter or (*_DELIMITERS, _SPACES):
            cells = _without_empty_end(_cut(line, delimiter))
            candidates = cells[:1] if delimiter == _SPACES else cells
            if len(cells) > 1 and any(map(names_an_image, candidates)):
                return Layout(number, delimiter, _header_for(cells, _cut(above, delimiter), delimiter))
        if names_an_image(line):
            return Layout(number, "\t", ["1"])
        above = line if line.strip() else above
    return None


def _header_for(cells: list[str], above: list[str], delimiter: str) -> list[str]:
    """Return the line above a first row as its header, or else numbers."""
    above = _without_empty_end(above)
    if len(above) > 1 and not any(cell.strip().isdecimal() for cell in above):
        if len(above) >= len(cells):
            return above
        if len(above) == len(cells) - 1:  # CelebA leaves the column of files without a name
            return ["1", *above]
    count = 2 if delimiter == _SPACES else len(cells)  # a file, and then text with spaces of its own
    return [str(number) for number in range(1, count + 1)]


def _first_lines(text: str) -> list[str]:
    return [line[:_LONGEST_HEADER] for line in text.split("\n", _LINES_BEFORE_A_HEADER)[:_LINES_BEFORE_A_HEADER]]


def _cut(line: str, delimiter: str) -> list[str]:
    if delimiter == _SPACES:
        return line.split()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def delimited_records(text: str, layout: Layout) -> Records:
    """Yield the rows below the header, but for blank ones and repeats of the header."""
    lines_above, delimiter, header = layout
    lines = text.split("\n")[lines_above:]
    if delimiter == _SPACES:
        for line, content in enumerate(lines, start=lines_above + 1):
            if cells := content.split(maxsplit=len(header) - 1):
                yield line, dict(zip(header, cells, strict=False))
        return

    plain_header = list(map(plain_name, header))
    rows = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            line = lines_above + rows.line_num
            surplus = row[len(header) :]
            if any(cell.strip() for cell in surplus):
                yield line, f"has more cells than the header; put quotes around text with a {delimiter!r} in it"
            elif any(cell.strip() for cell in row) and not _repeats(row, plain_header):
                yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise Unusable(f"line {lines_above + rows.line_num}: {error}") from error


def _repeats(row: list[str], plain_header: list[str]) -> bool:
    pairs = zip(row, plain_header, strict=False)
    return len(row) == len(plain_header) and all(plain_name(cell) == name for cell, name in pairs)


def json_records(text: str, names_an_image: NamesAnImage) -> Records:
    """Yield the rows of each JSON value. Values may be one to a line or spread over several.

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
        for record in _nested_rows(value, names_an_image):
            yield line, record if isinstance(record, dict) else "is not a JSON object"
        line += text.count("\n", begin, position)


def _plain_rows(value: Any) -> list[Any]:
    """Return the rows of a JSON value that is one row, or a list of them."""
    return value if isinstance(value, list) else [value]


def _nested_rows(value: Any, names_an_image: NamesAnImage) -> Iterable[Any]:
    """Return the rows of a JSON value in any of the usual shapes."""
    if not isinstance(value, dict):
        return _rows_of(value, names_an_image) or _plain_rows(value)
    if any(map(names_an_image, value.values())):
        return [value]
    if isinstance(value.get("images"), list) and isinstance(value.get("annotations"), list):
        return _coco_rows(value["images"], value["annotations"])
    if rows := _rows_of(value, names_an_image):
        return rows

    # Rows under a key, as in StyleGAN's and EDM's {"labels": [[file, class], ...]}. Several keys may be splits.
    parts = {key: rows for key, part in value.items() if (rows := _rows_of(part, names_an_image))}
    if len(parts) > 1:
        return [{"split": key} | row for key, rows in parts.items() for row in rows if isinstance(row, dict)]
    return next(iter(parts.values()), [value])


def _rows_of(value: Any, names_an_image: NamesAnImage) -> list[Any]:
    """Return the rows of {file: what}, [file], [[file, what]] or [{column: file}], or none of anything else."""
    if isinstance(value, dict) and any(map(names_an_image, islice(value, _ITEMS_SAMPLED))):
        return [{"1": file} | (what if isinstance(what, dict) else {"2": what}) for file, what in value.items()]
    if not isinstance(value, list):
        return []
    rows = [item if isinstance(item, dict) else _numbered(_plain_rows(item)) for item in value]
    return rows if any(names_an_image(cell) for row in rows[:_ITEMS_SAMPLED] for cell in row.values()) else []


def _numbered(cells: list[Any]) -> Record:
    return {str(number): cell for number, cell in enumerate(cells, start=1)}


def _coco_rows(images: list[Any], annotations: list[Any]) -> list[Record]:
    """Return each image's file with the fields of its first annotation, such as its caption."""
    by_image = {str(each.get("image_id")): each for each in reversed(annotations) if isinstance(each, dict)}
    return [
        by_image.get(str(image.get("id")), {}) | {"file_name": image.get("file_name")}
        for image in images
        if isinstance(image, dict)
    ]


def text_of(name: str, content: bytes, spec: SourceOptions, findings: Findings, code_page: str | None = None) -> str:
    """Return the text of the file `name`. Bytes that its encoding does not have are a fault, and are left out.

    A `code_page` is one that has been detected from more text than this.
    """
    encoding = encoding_of(content, spec.text_encoding or code_page)
    if encoding == UTF8 or encoding not in UNICODE:  # the others have a byte order mark
        findings.detect(text_encoding=None if content.isascii() else encoding)
    if encoding not in (UTF8, spec.text_encoding):
        advice = "" if encoding in UNICODE else "If that garbles them, give --text-encoding."
        findings.tally(f"text file(s) are not UTF-8, and are read as {encoding}", name, advice)
    elif not encoding.startswith((UTF8, "utf-8")) and not content.isascii() and is_utf8(content):
        findings.tally(f"text file(s) look like UTF-8, but are read as --text-encoding {encoding}", name)

    text = decode_text(content, encoding)
    is_damaged = REPLACEMENT in text and REPLACEMENT not in content.decode(encoding, errors="ignore")
    if not is_damaged:
        return text
    line = text.count("\n", 0, text.index(REPLACEMENT)) + 1
    reason = f"has bytes that are not {encoding.replace('_', '-')}; mend them, or give --text-encoding"
    findings.skipped.append((f"{name}, line {line}", reason))
    return text.replace(REPLACEMENT, "")


def decoded_labels(name: str, labels: np.ndarray, spec: SourceOptions, findings: Findings) -> np.ndarray:
    """Return an array of labels with text in place of bytes."""
    if labels.dtype.kind != "S":
        return labels
    distinct, places = np.unique(labels, return_inverse=True)
    lines = b"\n".join(b" ".join(label.splitlines()) for label in distinct.tolist())
    return np.array(text_of(name, lines, spec, findings).split("\n"))[places]
