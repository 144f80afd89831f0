"""The tables of a tree: which are read, and which image each of their rows describes."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ddpm_trainer.config.data import NO_METADATA, SourceOptions
from ddpm_trainer.data.entries import Findings, Unusable, some_of, suffix_of
from ddpm_trainer.data.sources.listing import read_file
from ddpm_trainer.data.sources.metadata import Annotation, Table, read_metadata
from ddpm_trainer.data.sources.names import FileIndex, is_paperwork, match_key
from ddpm_trainer.data.sources.sidecars import SIDECAR_SUFFIXES, Read
from ddpm_trainer.data.sources.splits import are_splits, has_both_sides, is_training, split_word

LARGEST_TABLE = 512 * 2**20  # bytes

_METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json", "metadata.parquet")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".lst")
_MOST_TABLES_TRIED = 100
_LARGEST_TABLE_TRIED = 128 * 2**20  # bytes; COCO's captions are within it, and its outlines are not
_MOST_NAMESAKES = 8  # of one file, among which a table's own name may choose

_Rows = dict[str, Annotation]
"""What a table says, by the name of each image."""


def is_metadata(name: str) -> bool:
    """Return whether the file's name declares it to be a table of labels and captions, such as metadata.csv."""
    return posixpath.basename(name).lower() in _METADATA_NAMES


def is_text(name: str) -> bool:
    """Return whether the file may describe images, as a sidecar or as a table."""
    return suffix_of(name) in SIDECAR_SUFFIXES + _TABLE_SUFFIXES or is_metadata(name)


class Catalog:
    """All that the tables of a tree say.

    A table is declared if it has a name such as metadata.csv, or is that of --metadata. What is wrong with it is a
    fault. Any other text that is no sidecar is tried as a table, and is read if it turns out to describe the images.
    """

    def __init__(
        self, files: Collection[str], companions: Collection[str], read: Read, spec: SourceOptions, findings: Findings
    ) -> None:
        self._files = files
        self._index = FileIndex(files, exact_only=companions)
        self._read = read
        self._spec = spec
        self._findings = findings
        self.declared: _Rows = {}
        self.found: _Rows = {}
        self.companions: set[str] = set()
        """The pictures that a row names beside its own image, and that have no row themselves."""

    def read(self, texts: Collection[str], sidecars: Collection[str]) -> None:
        """Read the tables among a tree's text files."""
        if self._spec.metadata == NO_METADATA or (self._spec.metadata and not self._files):
            return
        if self._spec.metadata:
            self._read_chosen(self._spec.metadata, texts)
        else:
            for name in texts:
                if is_metadata(name):
                    self._read_declared(name, self._read)
            self._try(name for name in texts if name not in sidecars and not is_metadata(name))
        rows = self.found | self.declared
        if self._files and not rows:
            self._findings.detect(metadata=NO_METADATA)
        self.companions = {name for row in rows.values() for name in row.companions} - rows.keys()

    def _read_chosen(self, chosen: str, texts: Collection[str]) -> None:
        if Path(chosen).is_absolute():
            # It may describe other archives too, so a row that matches nothing here is no fault.
            self._read_declared(Path(chosen).name, lambda _, limit: read_file(chosen, limit), is_shared=True)
        elif names := [name for name in texts if f"/{match_key(name)}".endswith(f"/{match_key(chosen)}")]:
            for name in names:
                self._read_declared(name, self._read)
        else:
            self._findings.skipped.append((f"--metadata {chosen}", "is not a table in the data, nor a file elsewhere"))

    def _read_declared(self, name: str, read: Read, *, is_shared: bool = False) -> None:
        table = self._table(name, read, LARGEST_TABLE)
        rows, unmatched = self._match(table)
        if not table.faults and not _what_is_in(table.rows.values()):
            table.faults.append(
                (name, "gives no labels or captions; name them with --label-column or --caption-column")
            )
        if unmatched and not (is_shared and rows):
            table.faults.append((name, f"{len(unmatched)} row(s) match no one file, such as {unmatched[0]}"))
        self._findings.skipped += table.faults
        if any(row.split for row in rows.values()):
            self._findings.tally("table(s) have a column of splits", name, "--no-splits ignores it.")
        self._findings.detect(metadata=posixpath.basename(name) if rows else None)
        self.declared |= rows

    def _try(self, names: Iterable[str]) -> None:
        """Read those of these files that describe the images, and name the others."""
        likeliest_first = sorted(names, key=lambda name: (suffix_of(name) not in _TABLE_SUFFIXES, name.count("/")))
        tables = list(self._tables_of_images([name for name in likeliest_first if not is_paperwork(name)]))
        are_lists_of_splits = self._spec.splits and has_both_sides(
            posixpath.basename(table.name) for table, _ in tables
        )
        for table, rows in tables:
            if are_lists_of_splits and (split := split_word(posixpath.basename(table.name))):
                rows = {name: row._replace(split=row.split or split) for name, row in rows.items()}
            self._tell_of_found(table, rows)
            if _what_is_in(rows.values()):
                self._findings.detect(metadata=posixpath.basename(table.name))
                for name, row in rows.items():
                    self.found[name] = _merged(self.found.get(name, row), row)

    def _tables_of_images(self, names: list[str]) -> Iterator[tuple[Table, _Rows]]:
        for place, name in enumerate(names):
            is_placeholder = "submission" in name.lower()  # Kaggle's sample_submission.csv has made-up labels
            if place < _MOST_TABLES_TRIED and not is_placeholder:
                before = self._findings.snapshot()
                table = self._table(name, self._read, _LARGEST_TABLE_TRIED)
                rows, _ = self._match(table)
                if rows and 2 * len(rows) >= min(len(table.rows), len(self._files)):
                    yield table, rows
                    continue
                self._findings.restore(before)  # the encoding of a file that is not read is of no interest
            self._findings.tally(
                "text file(s) are not read, since they are neither beside an image nor a table of the images",
                name,
                "To read one as a table, give --metadata NAME, and --image-column if need be.",
            )

    def _tell_of_found(self, table: Table, rows: _Rows) -> None:
        if not (what := _what_is_in(rows.values())):
            columns = f" Its columns are {some_of(table.header)}." if len(table.header) > 1 else ""
            advice = "--label-column or --caption-column names one to read." if columns else ""
            self._findings.notes.append(f"{table.name} lists images, but is not read.{columns} {advice}".strip())
            return
        note = f"{table.name} is read for the {what} of {len(rows):,} image(s)."
        if unmatched := len(table.rows) - len(rows):
            note += f" {unmatched:,} row(s) match no one file."
        if table.faults:
            note += f" {len(table.faults):,} row(s) are passed over: {' '.join(table.faults[0])}."
        self._findings.notes.append(f"{note} --metadata chooses another table, or none.")

    def _table(self, name: str, read: Read, limit: int) -> Table:
        try:
            content = read(name, limit)
        except Unusable as error:
            return Table(name, faults=[(name, str(error))])
        table = read_metadata(name, content, self._index, self._spec, self._findings)
        has_splits = are_splits({row.split for row in table.rows.values()}, self._spec)
        folder = posixpath.dirname(name)
        for key, row in table.rows.items():
            if row.split or row.companions or row.input:
                files = (self._index.exact(posixpath.join(folder, path)) for path in row.companions)
                of_input = self._only_file_like(posixpath.join(folder, row.input)) if row.input else None
                companions = tuple(filter(None, (*files, of_input)))
                table.rows[key] = row._replace(
                    split=row.split if has_splits else "", companions=companions, input=of_input
                )
        return table

    def _only_file_like(self, path: str) -> str | None:
        fits = [file] if (file := self._index.exact(path)) else self._index.alike(path)
        return fits[0] if len(fits) == 1 else None

    def _match(self, table: Table) -> tuple[_Rows, list[str]]:
        """Return a table's rows by the file that each describes, and the keys of those that describe none."""
        last_first = reversed(table.rows)  # so that of several rows for one file, the first stays
        files = {key: file for key in last_first if (file := self._file_of(key, table))}
        rows = {file: table.rows[key] for key, file in files.items()}
        return rows, [key for key in table.rows if key not in files]

    def _file_of(self, key: str, table: Table) -> str | None:
        """Return the one file that a row can mean. 1.jpg in train.csv is train/1.jpg, and not test/1.jpg."""
        if file := self._index.exact(key):
            return file
        fits = self._index.alike(key)
        if 1 < len(fits) <= _MOST_NAMESAKES and (split := split_word(table.rows[key].split or table.name)):
            fits = [name for name in fits if split_word(name) == split]
        return fits[0] if len(fits) == 1 and match_key(fits[0]) not in table.rows else None


def _what_is_in(rows: Collection[Annotation]) -> str:
    """Return what the rows give, such as "labels and splits", or ""."""
    given = {
        "labels": any(row.label for row in rows),
        "captions": any(row.caption for row in rows),
        "splits": any(row.split for row in rows),
        "groups": any(row.group for row in rows),
        "companions": any(row.companions for row in rows),
    }
    return " and ".join(kind for kind, is_given in given.items() if is_given)


def _merged(first: Annotation, second: Annotation) -> Annotation:
    """Return what two tables say of one image. One that is in both trainval.txt and val.txt is held out."""
    split = second.split if second.split and (not first.split or is_training(first.split)) else first.split
    return Annotation(
        first.label or second.label,
        first.caption or second.caption,
        split,
        first.companions or second.companions,
        first.input or second.input,
        first.group or second.group,
    )
