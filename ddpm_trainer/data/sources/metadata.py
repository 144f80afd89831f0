"""What one table says about images: which of its columns are the files, labels, captions and splits."""

import io
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, Findings, Unusable, suffix_of
from ddpm_trainer.data.sources import records
from ddpm_trainer.data.sources.names import FileIndex, match_key, pick_column, plain_name, tidy
from ddpm_trainer.data.sources.records import Record, Records, text_of
from ddpm_trainer.errors import TrainerError, first_line, import_extra, some_of

# The usual names of columns, the best first, as `plain_name` spells them.
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "cls", "finelabel")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt", "description", "txt")
SPLIT_COLUMNS = ("split", "subset", "partition", "set", "dataset", "usage", "isvalid", "istest", "istrain")
_FILE_COLUMNS = ("filename", "file", "image", "imagepath", "imagefile", "imagename", "filepath", "path")
_ID_COLUMNS = ("imageid", "imgid", "img", "imgname", "fileid", "fname", "id", "idcode", "name", "key")
_TARGET_COLUMNS = ("target", "edited", "output")  # how they begin; of a pair of images, this is the one to learn

# The columns in which a split is a code, and what the codes mean. The numbers of partitions are CelebA's.
_SPLIT_CODES = {
    "partition": {"0": "train", "1": "val", "2": "test"},
    "isvalid": {"0": "train", "false": "train", "1": "val", "true": "val"},
    "istest": {"0": "train", "false": "train", "1": "test", "true": "test"},
    "istrain": {"0": "test", "false": "test", "1": "train", "true": "train"},
}

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_END_PADDING = "\x1a\0"  # DOS's end-of-file mark, and zeros
_ROWS_SAMPLED = 1000
_MOST_WORDS_IN_A_LABEL = 2  # on average, in a column without a name


class Annotation(NamedTuple):
    """What a table or a sidecar says about one image."""

    label: str | None = None
    caption: str = ""
    split: str = ""
    companions: tuple[str, ...] = ()
    """The other pictures that its row names, such as a mask."""
    input: str | None = None
    """The one of those that is its input."""
    group: str = ""


class Columns(NamedTuple):
    """The columns to read. For files, labels and captions, None means the first of the usual names in each row."""

    file: str | None = None
    label: str | None = None
    caption: str | None = None
    split: str | None = None
    companions: tuple[str, ...] = ()
    input: str | None = None
    group: str | None = None


@dataclass
class Table:
    """A table that has been read, and not yet matched with files."""

    name: str
    rows: dict[str, Annotation] = field(default_factory=dict)
    """By the `match_key` of each image, relative to the same root as `name`."""
    header: list[str] = field(default_factory=list)
    faults: list[tuple[str, str]] = field(default_factory=list)


def annotation_of(record: Mapping[str, Any], columns: Columns) -> Annotation:
    """Return what one row of a table, or one JSON object, says."""
    label = _name_in(record, columns.label, LABEL_COLUMNS)
    caption = _cell_text(record, columns.caption, CAPTION_COLUMNS)
    split = split_in(columns.split, record.get(columns.split)) if columns.split else ""
    companions = tuple(_cell_text(record, name) for name in columns.companions)
    of_input = _cell_text(record, columns.input) or None
    return Annotation(label or None, caption, split, companions, of_input, _name_in(record, columns.group))


def _name_in(record: Mapping[str, Any], chosen: str | None, usual: Iterable[str] = ()) -> str:
    """Return the name of a class or of a group. A column of numbers with one gap in it comes out of pandas as 3.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", _cell_text(record, chosen, usual))


def split_in(column: str, cell: object) -> str:
    """Return the name of the split that a cell of this column stands for."""
    text = "" if cell is None else tidy(str(cell))
    return _SPLIT_CODES.get(plain_name(column), {}).get(text.lower(), text)


def _cell_text(record: Mapping[str, Any], chosen: str | None, usual: Iterable[str] = ()) -> str:
    """Return the tidied text in the column that `pick_column` finds, or ""."""
    value = record.get(pick_column(record, chosen, usual) or "")
    if isinstance(value, list):  # several captions: the first
        value = value[0] if value else None
    if isinstance(value, dict):  # whose printed form nobody means
        return _cell_text(value, None, usual)
    is_nan = value != value
    return "" if value is None or is_nan else tidy(str(value))


def read_metadata(name: str, content: bytes, files: FileIndex, spec: SourceOptions, findings: Findings) -> Table:
    """Return a table's rows, and whatever in it cannot be used."""
    table = Table(name)
    columns = Columns(
        spec.image_column, spec.label_column, spec.caption_column, input=spec.condition_column, group=spec.group_by
    )
    try:
        rows = _records(name, content, files, spec, findings)
        first_rows = list(islice(rows, _ROWS_SAMPLED))
        sample = [record for _, record in first_rows if isinstance(record, dict)]
        table.header = list(dict.fromkeys(key for record in sample for key in record))
        columns = _find_columns(table, sample, files, columns)
        _tell_of_guesses(name, columns, spec, findings)
        findings.detect(
            image_column=pick_column(table.header, columns.file, _FILE_COLUMNS),
            label_column=pick_column(table.header, columns.label, LABEL_COLUMNS),
            caption_column=pick_column(table.header, columns.caption, CAPTION_COLUMNS),
        )
        _add_rows(table, chain(first_rows, rows), columns)
    except Unusable as error:
        table.faults.append((name, str(error)))
    return table


def _records(name: str, content: bytes, files: FileIndex, spec: SourceOptions, findings: Findings) -> Records:
    """Return the rows of a file, in the format that its suffix names."""
    if suffix_of(name) == ".parquet":
        return enumerate(_parquet_rows(content), start=1)
    text = text_of(name, content, spec, findings).rstrip(_END_PADDING)
    if suffix_of(name) in _JSON_SUFFIXES:
        return records.json_records(text, files.names_an_image)

    file_columns = [plain_name(spec.image_column)] if spec.image_column else _FILE_COLUMNS
    layout = (
        records.layout_by_header(text, file_columns, spec.delimiter)
        or records.layout_by_header(text, _ID_COLUMNS, spec.delimiter)
        or records.layout_by_content(text, files.names_an_image, spec.delimiter)
    )
    if not layout:
        raise Unusable("has no header row with a file_name column; --image-column names another")
    findings.detect(delimiter=layout.delimiter)
    return records.delimited_records(text, layout)


def _parquet_rows(content: bytes) -> list[Record]:
    try:
        return import_extra("pyarrow.parquet", "datasets").read_table(io.BytesIO(content)).to_pylist()
    except (OSError, ValueError, TrainerError) as error:
        raise Unusable(f"cannot be read as a table: {first_line(error)}") from error


def _find_columns(table: Table, sample: Sequence[Record], files: FileIndex, chosen: Columns) -> Columns:
    """Return the columns that the user chose, completed by the names and the content of the others."""
    header = table.header
    of_inputs = pick_column(header, chosen.input)
    if sample and chosen.input and not of_inputs:
        raise Unusable(f"has no column {chosen.input} among {some_of(header)}")
    candidates = [name for name in header if name != of_inputs]
    file = pick_column(candidates, chosen.file, _FILE_COLUMNS) or _file_column(candidates, sample, files, chosen)
    if sample and not file:
        raise Unusable(f"has no column of file names among {some_of(header)}; --image-column names it")
    others = [name for name in header if name != file]
    companions = tuple(
        name for name in others if any(suffix_of(str(row.get(name))) in IMAGE_SUFFIXES for row in sample[:1])
    )
    has_a_usual_name = plain_name(file or "") in _FILE_COLUMNS and not chosen.file and not of_inputs
    split = pick_column(others, None, SPLIT_COLUMNS)
    columns = chosen._replace(file=None if has_a_usual_name else file, split=split, companions=companions)

    is_one_unnamed_column = len(others) == 1 and others[0].isdecimal() and not companions
    if not is_one_unnamed_column or chosen.label or chosen.caption:
        return columns
    return _with_unnamed_column(columns, others[0], table.name, sample)


def _tell_of_guesses(name: str, columns: Columns, spec: SourceOptions, findings: Findings) -> None:
    if columns.file and not columns.file.isdecimal() and not spec.image_column:
        what = f"table(s) have the images' names taken from the column {columns.file}"
        findings.tally(what, name, "--image-column overrules.")
    if (columns.label, columns.caption) != (spec.label_column, spec.caption_column):
        kind, other, column = (
            ("labels", "caption", columns.label) if columns.label else ("captions", "label", columns.caption)
        )
        findings.tally(
            f"table(s) have a column without a name, which is taken for {kind}",
            name,
            f"--{other}-column {column} overrules.",
        )


def _file_column(header: list[str], sample: Sequence[Record], files: FileIndex, chosen: Columns) -> str | None:
    """Return the column in which most cells name an image. Only in a column such as `id` may that be a bare number."""
    if chosen.file:
        return None

    def count_images(column: str) -> int:
        cells = [record.get(column) for record in sample]
        if plain_name(column) in _ID_COLUMNS:
            return sum(files.names_an_image(cell) or bool(files.alike(str(cell))) for cell in cells)
        return sum(map(files.names_an_image, cells))

    counts = {name: count_images(name) for name in header if plain_name(name) not in LABEL_COLUMNS + CAPTION_COLUMNS}
    if not any(counts.values()):
        return None
    return max(counts, key=lambda name: (counts[name], plain_name(name).startswith(_TARGET_COLUMNS)))


def _with_unnamed_column(columns: Columns, column: str, table_name: str, sample: Sequence[Record]) -> Columns:
    """Take the one column beside the files for splits, captions or labels, by the table's name and the cells' words."""
    title = posixpath.basename(table_name).lower()
    if "partition" in title or "split" in title:
        return columns._replace(split=column)
    cells = [_cell_text(record, column) for record in sample]
    is_prose = "caption" in title or fmean(len(cell.split()) for cell in cells) > _MOST_WORDS_IN_A_LABEL
    if not is_prose:
        return columns._replace(label=column)
    has_letters = any(character.isalpha() for cell in cells for character in cell)  # boxes and landmarks have none
    return columns._replace(caption=column) if has_letters else columns


def _add_rows(table: Table, rows: Records, columns: Columns) -> None:
    folder = posixpath.dirname(table.name)
    missing_columns = {chosen for chosen in (columns.label, columns.caption) if chosen}
    is_unnamed_split = bool(columns.split and columns.split.isdecimal())
    for line, record in rows:
        where = f"{table.name}, line {line}"
        if isinstance(record, str):
            table.faults.append((where, record))
            continue
        file = _cell_text(record, columns.file, _FILE_COLUMNS)
        if not file:
            table.faults.append((where, "names no file"))
            continue
        missing_columns -= {chosen for chosen in missing_columns if pick_column(record, chosen)}
        annotation = annotation_of(record, columns)
        if is_unnamed_split and "partition" in table.name.lower():
            annotation = annotation._replace(split=split_in("partition", annotation.split))
        key = match_key(posixpath.join(folder, file.replace("\\", "/")))
        first = table.rows.setdefault(key, annotation)
        if (annotation.label, annotation.caption) != (first.label, first.caption):
            table.faults.append((where, f"describes {file} again, differently"))
    if table.rows:
        table.faults += [(table.name, f"has no column {chosen}") for chosen in sorted(missing_columns)]
