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

_FILE_COLUMNS = ("filename", "file", "image", "imagepath", "imagefile", "imagename", "filepath", "path")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "cls", "finelabel")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")
_LINES_BEFORE_A_HEADER = 50
_INVISIBLE = re.compile(r"[\0\ufeff\u200b]|\x1b\[[0-9;]*m")  # padding, marks and terminal colours


class Annotation(NamedTuple):
    label: str | None = None
    caption: str = ""


def pick_column(names: Iterable[str], chosen: str | None, usual: Iterable[str]) -> str | None:
    """The column that the user chose, or else the first of the usual ones, whatever its case and spacing."""
    by_plain_name = {_plain(name): name for name in names}
    return next(
        (by_plain_name[each] for each in ([_plain(chosen)] if chosen else usual) if each in by_plain_name), None
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def annotation_of(record: Mapping[str, Any], columns: Columns) -> Annotation:
    label = _text(record.get(pick_column(record, columns.label, LABEL_COLUMNS) or ""))
    caption = _text(record.get(pick_column(record, columns.caption, CAPTION_COLUMNS) or ""))
    # A column of class numbers with one gap in it comes out of pandas as 3.0.
    return Annotation(re.sub(r"^(\d+)[.,]0+$", r"\1", label) or None, caption)


def _text(value: Any) -> str:
    if isinstance(value, list):  # several captions: the first
        value = value[0] if value else None
    return "" if value is None or value != value else tidy(str(value))


def tidy(text: str) -> str:
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def match_key(name: str) -> str:
    """Equal for the spellings that one file's name has on different systems."""
    return posixpath.normpath(tidy(name).replace("\\", "/"))


def read_metadata(name: str, content: bytes, columns: Columns, findings: Findings) -> dict[str, Annotation]:
    """By the `match_key` of each file, relative to the same root as `name`."""
    text = decode_text(content).rstrip("\x1a\0")
    annotations: dict[str, Annotation] = {}
    faults, unseen = len(findings.skipped), set(filter(None, columns))
    try:
        for line, record in _json_records(text) if ".json" in name.lower() else _csv_records(text):
            file = "" if isinstance(record, str) else _text(record.get(pick_column(record, None, _FILE_COLUMNS) or ""))
            if isinstance(record, str) or not file:
                findings.skipped.append(
                    (f"{name}, line {line}", record if isinstance(record, str) else "names no file")
                )
                continue
            unseen -= {chosen for chosen in unseen if pick_column(record, chosen, ())}
            key = match_key(posixpath.join(posixpath.dirname(name), file.replace("\\", "/")))
            annotation = annotation_of(record, columns)
            if annotations.setdefault(key, annotation) != annotation:
                findings.skipped.append((f"{name}, line {line}", f"describes {file} again, differently"))
    except Unusable as error:
        findings.skipped.append((name, str(error)))
    findings.skipped += [(name, f"has no column {chosen}") for chosen in sorted(unseen) if annotations]
    if len(findings.skipped) == faults and not any(label or caption for label, caption in annotations.values()):
        findings.skipped.append(
            (name, "gives no labels or captions; name them with --label-column or --caption-column")
        )
    return annotations


def _csv_records(text: str) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each row with its line number, or what is wrong with it."""
    lines = text.split("\n")
    first, delimiter, header = _find_header(lines)
    rows = csv.reader(io.StringIO("\n".join(lines[first + 1 :])), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            line = first + 1 + rows.line_num
            if any(cell.strip() for cell in row[len(header) :]):
                yield line, f"has more cells than the header; put quotes around text with a {delimiter!r} in it"
            elif any(cell.strip() for cell in row) and list(map(_plain, row)) != list(map(_plain, header)):
                yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise Unusable(f"line {first + 1 + rows.line_num}: {error}") from error


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line that, cut at some delimiter, has a column of file names and at least one more."""
    for number, line in enumerate(lines[:_LINES_BEFORE_A_HEADER]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if sum(bool(cell.strip()) for cell in cells) > 1 and pick_column(cells, None, _FILE_COLUMNS):
                while not cells[-1].strip():
                    cells.pop()
                return number, delimiter, cells
    raise Unusable("has no header row with a file_name column and a label or text column")


def _json_records(text: str) -> Iterator[tuple[int, dict[str, Any] | str]]:
    """Objects, one to a line or spread over several, or a list of them."""
    decoder, gap, place, line = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff\x1e]*"), 0, 1
    while (match := gap.match(text, place)) and match.end() < len(text):
        line, begin = line + text.count("\n", place, match.end()), match.end()
        try:
            value, place = decoder.raw_decode(text, begin)
        except (ValueError, RecursionError):
            yield line, "is not valid JSON"
            place = text.find("\n", begin) % (len(text) + 1)
            continue
        for record in value if isinstance(value, list) else [value]:
            yield line, record if isinstance(record, dict) else "is not a JSON object"
        line += text.count("\n", begin, place)
