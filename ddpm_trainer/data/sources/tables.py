"""Parquet and Arrow files, which is how Hugging Face datasets are stored."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpm_trainer.data.entries import Columns, Container, Entry, Findings, Unusable
from ddpm_trainer.data.sources.metadata import CAPTION_COLUMNS, LABEL_COLUMNS, annotation_of, pick_column
from ddpm_trainer.errors import first_line, import_extra

_ROWS_AT_ONCE = 64


def read_table(path: Path, prefix: str, columns: Columns, findings: Findings) -> Container:
    arrow, parquet = import_extra("pyarrow", "datasets"), import_extra("pyarrow.parquet", "datasets")

    def batches(wanted: list[str]) -> Iterator[Any]:
        if path.suffix.lower() == ".parquet":
            yield from parquet.ParquetFile(path).iter_batches(_ROWS_AT_ONCE, columns=wanted)
        else:
            yield from (batch.select(wanted) for batch in arrow.ipc.open_stream(arrow.memory_map(str(path))))

    try:
        if path.suffix.lower() == ".parquet":
            schema, count = parquet.read_schema(path), parquet.read_metadata(path).num_rows
        else:
            schema = arrow.ipc.open_stream(arrow.memory_map(str(path))).schema
            count = sum(batch.num_rows for batch in batches(schema.names))
    except (OSError, arrow.ArrowException) as error:
        raise Unusable(f"cannot be read as a table: {first_line(error)}") from error

    binary = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    image = pick_column(binary, None, ("image", "img", "jpg", "png")) or next(iter(binary), None)
    if image is None:
        raise Unusable(f"has no column of encoded images among {', '.join(schema.names)}")
    label = pick_column(schema.names, columns.label, LABEL_COLUMNS)
    caption = pick_column(schema.names, columns.caption, CAPTION_COLUMNS)
    for chosen in (chosen for chosen, found in zip(columns, (label, caption), strict=True) if chosen and not found):
        raise Unusable(f"has no column {chosen} among {', '.join(schema.names)}")
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    names = features[label].get("names", []) if isinstance(features.get(label), dict) else []

    def entries() -> Iterator[Entry]:
        rows = (row for batch in batches(list({image, label or image, caption or image})) for row in batch.to_pylist())
        try:
            for index, row in enumerate(rows):
                if label and names and isinstance(row[label], int):
                    row[label] = names[row[label]] if 0 <= row[label] < len(names) else None
                yield Entry(f"{prefix}{index}", _content(row.pop(image), path), *annotation_of(row, columns))
        except (OSError, arrow.ArrowException) as error:
            findings.skipped.append((path.name, f"is damaged part of the way through: {first_line(error)}"))

    return Container(count, entries, names)


def _content(cell: Any, table: Path) -> bytes | Path | Unusable:
    """A cell is the encoded image, or Hugging Face's {bytes, path}."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or (cell.get("path") and table.parent / cell["path"])
    return cell or Unusable("is empty")
