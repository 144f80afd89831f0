"""Parquet and Arrow files, which is how Hugging Face datasets are stored."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.data.entries import Container, Entry, Findings, Unusable, blaming_the_file, raise_machine_fault
from ddpm_trainer.data.sources.archives import read_zip_member
from ddpm_trainer.data.sources.metadata import (
    CAPTION_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    Columns,
    annotation_of,
    split_in,
)
from ddpm_trainer.data.sources.names import pick_column
from ddpm_trainer.data.sources.splits import Side, are_splits, side_of, split_word
from ddpm_trainer.errors import first_line, import_extra, some_of

_ROWS_AT_ONCE = 64
_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_COMPANION_COLUMN = re.compile(r"mask|seg|label|annot|depth|thumb|preview|condition|hash|embed|latent", re.IGNORECASE)
_IN_A_LOCAL_ZIP = re.compile(r"zip://(?P<member>.+?)::(?P<archive>(?!.*://).+)")  # as Hugging Face writes it


class NoImages(Unusable):
    """The reason for a table that has no column of images."""


class _Table:
    """A Parquet file or an Arrow stream, with its schema and its number of rows."""

    def __init__(self, path: Path, *, unnests: bool) -> None:
        self._arrow = import_extra("pyarrow", "datasets")
        self._parquet = import_extra("pyarrow.parquet", "datasets")
        self.path = path
        self._is_parquet = path.suffix.lower() == ".parquet"
        self.errors = (OSError, self._arrow.ArrowException)
        """What reading a damaged file raises."""
        with blaming_the_file(path, "cannot be read as a table", self.errors):
            if self._is_parquet:
                self.schema = self._parquet.read_schema(path)
                self.count = self._parquet.read_metadata(path).num_rows
            else:
                self.schema = self._open_stream().schema
                self.count = sum(batch.num_rows for batch in self._batches(self.schema.names))
        self.nested = {
            inner.name: field.name
            for field in self.schema
            if unnests and self._arrow.types.is_struct(field.type) and "binary" not in str(field.type)
            for inner in field.type
            if inner.name not in self.schema.names
        }
        """The column of each key that is inside one, as `datasets` keeps a WebDataset's JSON."""
        self.columns = [name for name in self.schema.names if name not in self.nested.values()] + list(self.nested)

    def rows(self, wanted: list[str]) -> Iterator[dict[str, Any]]:
        """Yield each row, with only the `wanted` columns."""
        for batch in self._batches(list({self.nested.get(name, name) for name in wanted})):
            for row in batch.to_pylist():
                yield {
                    name: (row[self.nested[name]] or {}).get(name) if name in self.nested else row[name]
                    for name in wanted
                }

    def _batches(self, wanted: list[str]) -> Iterator[Any]:
        if self._is_parquet:
            yield from self._parquet.ParquetFile(self.path).iter_batches(_ROWS_AT_ONCE, columns=wanted)
        else:
            for batch in self._open_stream():
                yield batch.select(wanted)

    def _open_stream(self) -> Any:
        return self._arrow.ipc.open_stream(self._arrow.memory_map(str(self.path)))


def read_table(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> Container:
    """Return an entry for each row of a table, named by `prefix` and its number."""
    table = _Table(path, unnests=not spec.guesses_as_release_2)
    image_column = _image_column(table.schema, path.name, spec, findings)
    label_column = _annotation_column(table.columns, spec.label_column, LABEL_COLUMNS)
    caption_column = _annotation_column(table.columns, spec.caption_column, CAPTION_COLUMNS)
    findings.detect(image_column=image_column, label_column=label_column, caption_column=caption_column)
    split_column, splits = _splits(table, spec)
    if split_column:
        findings.splits.update(splits)
        findings.tally("table(s) have a column of splits", path.name, "--no-splits ignores it.")
    sides = {split: side_of(split, spec) for split in ("", *splits)}
    class_names = _class_names(table.schema, label_column)
    columns = Columns(label=spec.label_column, caption=spec.caption_column, split=split_column, group=spec.group_by)
    group_column = pick_column(table.columns, spec.group_by)
    wanted = list({image_column, *filter(None, (label_column, caption_column, split_column, group_column))})

    def entries() -> Iterator[Entry]:
        with ExitStack() as opened:
            open_zip = cache(lambda archive: opened.enter_context(zipfile.ZipFile(archive)))
            try:
                for index, row in enumerate(table.rows(wanted)):
                    if label_column and class_names and isinstance(row[label_column], int):
                        number = row[label_column]
                        row[label_column] = class_names[number] if 0 <= number < len(class_names) else None
                    cell = row.pop(image_column)
                    label, caption, split, *_, group = annotation_of(row, columns)
                    if sides[split] is not Side.LEFT_OUT:
                        content = _content(cell, path, open_zip)
                        held_out = sides[split] is Side.HELD_OUT
                        yield Entry(f"{prefix}{index}", content, label, caption, held_out, group=group)
            except table.errors as error:
                raise_machine_fault(error, path)
                findings.skipped.append((path.name, f"is damaged part of the way through: {first_line(error)}"))

    left_out = sum(count for split, count in splits.items() if sides[split] is Side.LEFT_OUT)
    return Container(table.count - left_out, entries, class_names)


def _image_column(schema: Any, name: str, spec: SourceOptions, findings: Findings) -> str:
    """Return the column of bytes that was chosen or has a usual name, or else the first that is not like a mask."""
    binary = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    if not binary:
        raise NoImages(f"has no column of encoded images among {some_of(schema.names)}")
    if spec.condition_column:
        of_inputs = pick_column(binary, spec.condition_column)
        if of_inputs is None or len(binary) < 2:
            raise Unusable(f"has no column {spec.condition_column} beside another of images: {some_of(binary)}")
        binary.remove(of_inputs)
    column = pick_column(binary, spec.image_column, _IMAGE_COLUMNS)
    if spec.image_column and not column:
        raise Unusable(f"has no column {spec.image_column} among its columns of images: {some_of(binary)}")
    if not column:
        likely = [each for each in binary if not _COMPANION_COLUMN.search(each)]
        column = (likely or binary)[0]
    if len(binary) > 1 and not spec.image_column:
        others = some_of([each for each in binary if each != column])
        what = f"table(s) have their images read from the column {column}, and not from {others}"
        findings.tally(what, name, "--image-column overrules.")
    return column


def _splits(table: _Table, spec: SourceOptions) -> tuple[str | None, Counter[str]]:
    """Return the column of splits and the number of rows in each, or nothing if the table has no such column."""
    column = pick_column(table.columns, None, SPLIT_COLUMNS)
    if column is None:
        return None, Counter()
    with blaming_the_file(table.path, "cannot be read as a table", table.errors):
        counts = Counter(split_in(column, row[column]) for row in table.rows([column]))
    # One shard may hold nothing but test rows.
    is_about_splits = are_splits(counts, spec) or (spec.splits and all(map(split_word, counts)))
    return (column, counts) if is_about_splits else (None, Counter())


def _annotation_column(columns: list[str], chosen: str | None, usual: tuple[str, ...]) -> str | None:
    """Return the column of labels or of captions, if there is one. One that the user chose must be there."""
    column = pick_column(columns, chosen, usual)
    if chosen and not column:
        raise Unusable(f"has no column {chosen} among {', '.join(columns)}")
    return column


def _class_names(schema: Any, label_column: str | None) -> list[str]:
    """Return the names that Hugging Face has stored for the numbers in a column, if any."""
    metadata = schema.metadata or {}
    info = json.loads(metadata.get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(label_column)
    return feature.get("names", []) if isinstance(feature, dict) else []


def _content(cell: Any, table_path: Path, open_zip: Callable[[str], zipfile.ZipFile]) -> bytes | Path | Unusable:
    """Return the image in a cell, which is its encoded bytes or Hugging Face's {bytes, path}."""
    if not isinstance(cell, dict):
        return cell or Unusable("is empty")
    if cell.get("bytes"):
        return cell["bytes"]
    if not cell.get("path"):
        return Unusable("is empty")
    if zipped := _IN_A_LOCAL_ZIP.fullmatch(cell["path"]):
        try:
            return read_zip_member(open_zip(zipped["archive"]), zipped["member"])
        except (OSError, zipfile.BadZipFile) as error:
            raise_machine_fault(error, zipped["archive"])
            return Unusable(f"is in {zipped['archive']}, which cannot be opened: {first_line(error)}")
    return table_path.parent / cell["path"]
