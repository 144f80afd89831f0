"""The text of a tree that describes its images: sidecars, such as 1.txt beside 1.png, and tables."""

import json
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from ddpm_trainer.config.data import NO_METADATA, SourceOptions
from ddpm_trainer.core.text import UNICODE, encoding_of, is_utf8
from ddpm_trainer.data.entries import Findings, Unusable, suffix_of
from ddpm_trainer.data.sources.listing import read_file
from ddpm_trainer.data.sources.metadata import Annotation, Columns, Table, annotation_of, read_metadata
from ddpm_trainer.data.sources.names import FileIndex, is_paperwork, match_key, stem_of, tidy
from ddpm_trainer.data.sources.records import text_of
from ddpm_trainer.data.sources.splits import are_splits, has_both_sides, is_training, split_word
from ddpm_trainer.errors import some_of

LARGEST_SIDECAR = 2**20  # bytes
SIDECAR_SUFFIXES = (".txt", ".caption", ".cls", ".json")

_MOST_FILES_TO_GUESS_FROM = 200

Read = Callable[[str, int], bytes]
"""Returns a file's bytes, from its name and a limit on their number, or raises `Unusable`."""

LARGEST_TABLE = 512 * 2**20  # bytes

_METADATA_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json", "metadata.parquet")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".lst")
_MOST_TABLES_TRIED = 100
_LARGEST_TABLE_TRIED = 128 * 2**20  # bytes; COCO's captions are within it, and its outlines are not
_MOST_NAMESAKES = 8  # of one file, among which a table's own name may choose

_Rows = dict[str, Annotation]
"""What a table says, by the name of each image."""


class Sidecars:
    """The sidecars among a tree's files."""

    def __init__(self, names: Iterable[str], read: Read, spec: SourceOptions, findings: Findings) -> None:
        self._read = read
        self._spec = spec
        self._findings = findings
        self._columns = Columns(label=spec.label_column, caption=spec.caption_column, group=spec.group_by)
        self._names = {_with_lower_case_suffix(name): name for name in names if suffix_of(name) in SIDECAR_SUFFIXES}

    def of_any(self, images: Iterable[str]) -> set[str]:
        """Return the names of the sidecars that these images have."""
        if not self._names:
            return set()
        wanted = (stem + suffix for name in images for stem in _stems(name) for suffix in SIDECAR_SUFFIXES)
        return {self._names[name] for name in wanted if name in self._names}

    def annotation(self, image: str) -> Annotation:
        """Return an image's label and caption. Plain text overrules JSON."""
        if not self._names:
            return Annotation()
        stems = _stems(image)
        texts = {suffix: self._text(stems, suffix) for suffix in SIDECAR_SUFFIXES}

        from_json = Annotation()
        with suppress(ValueError, RecursionError):  # other programs keep their own JSON beside images
            record = json.loads(texts[".json"]) if texts[".json"] else None
            if isinstance(record, dict):
                from_json = annotation_of(record, self._columns)
        label = tidy(texts[".cls"]) or from_json.label
        caption = self._caption(image, texts[".txt"] or texts[".caption"]) or from_json.caption
        if texts[".json"] and not label and not caption and not from_json.group:
            advice = "--label-column or --caption-column names a key."
            self._findings.tally("image(s) have a .json file that gives no label or caption", image, advice)
        return Annotation(label, caption, group=from_json.group)

    def _caption(self, image: str, text: str) -> str:
        """Return a file's captions, one to a line. Its own lines may be one wrapped caption, or several captions."""
        lines = [line for line in map(tidy, text.split("\n")) if line]
        if len(lines) > 1 and self._spec.caption_lines == "join":
            advice = "--caption-lines first takes the first alone, and random draws one each time."
            self._findings.tally("image(s) have a caption of several lines, which are joined", image, advice)
            return " ".join(lines)
        return "\n".join(lines if self._spec.caption_lines == "random" else lines[:1])

    def _text(self, stems: Iterable[str], suffix: str) -> str:
        """Return the text of the first of the stems that has a file with this suffix, or ""."""
        name = next(filter(None, (self._names.get(stem + suffix) for stem in stems)), None)
        if name is None:
            return ""
        try:
            content = self._read(name, LARGEST_SIDECAR)
        except Unusable as error:
            self._findings.skipped.append((name, str(error)))
            return ""
        return text_of(name, content, self._spec, self._findings, None if is_utf8(content) else self._code_page)

    @cached_property
    def _code_page(self) -> str:
        """The one guess for all the sidecars that are not UTF-8, since a single caption is too short to tell."""
        contents = (content for content in self._contents() if encoding_of(content) not in UNICODE)
        return encoding_of(b"\n".join(islice(contents, _MOST_FILES_TO_GUESS_FROM)))

    def _contents(self) -> Iterator[bytes]:
        for name in sorted(self._names.values()):
            with suppress(Unusable):
                yield self._read(name, LARGEST_SIDECAR)


def _stems(image: str) -> tuple[str, str, str]:
    """Return what a sidecar's name may begin with: a.rgb.png, a.rgb, or as in WebDataset a."""
    folder, slash, base = image.rpartition("/")
    return image, stem_of(image), folder + slash + base.partition(".")[0]


def _with_lower_case_suffix(name: str) -> str:
    suffix = suffix_of(name)
    return name[: -len(suffix)] + suffix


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
        if self._spec.image_column and len(rows) == len(table.rows) and not table.faults:
            return  # whoever names its column knows of the table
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
    merged = Annotation._make(ours or theirs for ours, theirs in zip(first, second, strict=True))
    return merged._replace(split=second.split) if second.split and is_training(first.split) else merged
