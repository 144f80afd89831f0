"""Parquet and Arrow files, which is how Hugging Face datasets are stored."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpm_trainer.data.entries import Columns, Container, Entry, Findings, Unusable
from ddpm_trainer.data.sources.metadata import CAPTION_COLUMNS, LABEL_COLUMNS, annotation_of, pick_column
from ddpm_trainer.errors import first_line, import_extra

_ROWS_AT_ONCE = 64
_IMAGE_COLUMNS = ("image", "img", "jpg", "png")


class _Table:
    """A Parquet file or an Arrow stream, with its schema and its number of rows."""

    def __init__(self, path: Path) -> None:
        self._arrow = import_extra("pyarrow", "datasets")
        self._parquet = import_extra("pyarrow.parquet", "datasets")
        self._path = path
        self._is_parquet = path.suffix.lower() == ".parquet"
        self.errors = (OSError, self._arrow.ArrowException)
        """What reading a damaged file raises."""
        try:
            if self._is_parquet:
                self.schema = self._parquet.read_schema(path)
                self.count = self._parquet.read_metadata(path).num_rows
            else:
                self.schema = self._open_stream().schema
                self.count = sum(batch.num_rows for batch in self._batches(self.schema.names))
        except self.errors as error:
            raise Unusable(f"cannot be read as a table: {first_line(error)}") from error

    def rows(self, wanted: list[str]) -> Iterator[dict[str, Any]]:
        """Yield each row, with only the `wanted` columns."""
        for batch in self._batches(wanted):
            yield from batch.to_pylist()

    def _batches(self, wanted: list[str]) -> Iterator[Any]:
        if self._is_parquet:
            yield from self._parquet.ParquetFile(self._path).iter_batches(_ROWS_AT_ONCE, columns=wanted)
        else:
            for batch in self._open_stream():
                yield batch.select(wanted)

    def _open_stream(self) -> Any:
        return self._arrow.ipc.open_stream(self._arrow.memory_map(str(self._path)))


def read_table(path: Path, prefix: str, columns: Columns, findings: Findings) -> Container:
    """Return an entry for each row of a table, named by `prefix` and its number."""
    table = _Table(path)
    image_column = _image_column(table.schema)
    label_column = _annotation_column(table.schema, columns.label, LABEL_COLUMNS)
    caption_column = _annotation_column(table.schema, columns.caption, CAPTION_COLUMNS)
    class_names = _class_names(table.schema, label_column)
    wanted = list({image_column, label_column or image_column, caption_column or image_column})

    def entries() -> Iterator[Entry]:
        try:
            for index, row in enumerate(table.rows(wanted)):
                if label_column and class_names and isinstance(row[label_column], int):
                    number = row[label_column]
                    row[label_column] = class_names[number] if 0 <= number < len(class_names) else None
                content = _content(row.pop(image_column), path)
                label, caption = annotation_of(row, columns)
                yield Entry(f"{prefix}{index}", content, label, caption)
        except table.errors as error:
            findings.skipped.append((path.name, f"is damaged part of the way through: {first_line(error)}"))

    return Container(table.count, entries, class_names)


def _image_column(schema: Any) -> str:
    """Return the column of bytes that has one of the usual names, or else the first column of bytes."""
    binary = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    if not binary:
        raise Unusable(f"has no column of encoded images among {', '.join(schema.names)}")
    return pick_column(binary, None, _IMAGE_COLUMNS) or binary[0]


def _annotation_column(schema: Any, chosen: str | None, usual: tuple[str, ...]) -> str | None:
    """Return the column of labels or of captions, if there is one. One that the user chose must be there."""
    column = pick_column(schema.names, chosen, usual)
    if chosen and not column:
        raise Unusable(f"has no column {chosen} among {', '.join(schema.names)}")
    return column


def _class_names(schema: Any, label_column: str | None) -> list[str]:
    """Return the names that Hugging Face has stored for the numbers in a column, if any."""
    metadata = schema.metadata or {}
    info = json.loads(metadata.get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(label_column)
    return feature.get("names", []) if isinstance(feature, dict) else []


def _content(cell: Any, table_path: Path) -> bytes | Path | Unusable:
    """Return the image in a cell, which is its encoded bytes or Hugging Face's {bytes, path}."""
    if not isinstance(cell, dict):
        return cell or Unusable("is empty")
    if cell.get("bytes"):
        return cell["bytes"]
    if cell.get("path"):
        return table_path.parent / cell["path"]
    return Unusable("is empty")
