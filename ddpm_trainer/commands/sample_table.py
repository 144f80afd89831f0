"""Samples as a labelled data set: a folder for each class, and metadata.csv."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddpm_trainer.core.outputs import write_output
from ddpm_trainer.core.text import decode_text, encode_text, encoding_of
from ddpm_trainer.errors import TrainerError

NAME = "metadata.csv"
Row = Mapping[str, object]

_OUR_COLUMNS = {"file_name", "label", "seed", "index"}
_FORMULA_SIGN = r"^[=+@\t\r]|^-(?!\d+$)"
# What some file system refuses or hides, and the sign that begins an escape.
_UNFIT_FOR_A_FOLDER = rf'{_FORMULA_SIGN}|[<>:"/\\|?*%\x00-\x1f]|^[. ]|[. ]$|^(?i:con|prn|aux|nul|com\d|lpt\d)$'
_LONGEST_FOLDER = 60  # characters, of up to four bytes


def class_folders(classes: Sequence[str]) -> dict[str, str]:
    """Return a folder's name for each class: its own, as far as every file system can hold that and tell it apart."""
    names = [_escaped(name, _UNFIT_FOR_A_FOLDER)[:_LONGEST_FOLDER] for name in classes]
    uses = Counter(map(str.casefold, names))
    return {
        label: name if uses[name.casefold()] == 1 else f"{name}%{number}"
        for number, (label, name) in enumerate(zip(classes, names, strict=True))
    }


def read_table(folder: Path) -> list[dict[str, str]]:
    """Return the rows that earlier commands wrote, even if a spreadsheet has saved them since. Refuse another table."""
    if not (path := folder / NAME).exists():
        return []
    content = path.read_bytes()
    text = decode_text(content, encoding_of(content))
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter)
    if not set(reader.fieldnames or ()) >= _OUR_COLUMNS:
        raise TrainerError(f"{path} was not written by `sample`, which would change it. Choose another --out.")
    return list(reader)


def add_to_table(folder: Path, new: Sequence[Row]) -> Path:
    """Add rows, and drop those of files that have been deleted or replaced, on which a loader would fail."""
    rows: dict[object, Row] = {row["file_name"]: row for row in read_table(folder)}
    rows |= {row["file_name"]: {**row, "label": _escaped(str(row["label"]), _FORMULA_SIGN)} for row in new}
    text = io.StringIO()
    writer = csv.DictWriter(text, list({column: None for row in rows.values() for column in row}))
    writer.writeheader()
    writer.writerows(row for name, row in rows.items() if (folder / str(name)).is_file())
    write_output(folder / NAME, lambda file: file.write(encode_text(text.getvalue())), overwrite=True)
    return folder / NAME


def _escaped(name: str, unfit: str) -> str:
    """Return the name with the first character of each match written as in a URL."""
    return re.sub(unfit, lambda match: f"%{ord(match[0][0]):02X}{match[0][1:]}", name)
