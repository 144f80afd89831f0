"""A tree of files, in a folder or an archive: which are images, and what each one's label and caption are."""

import json
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.core.text import decode_text
from ddpm_trainer.data.entries import (
    HELD_OUT_SPLITS,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    Columns,
    Entry,
    Findings,
    Unusable,
    suffix_of,
)
from ddpm_trainer.data.sources.metadata import METADATA_NAMES, Annotation, annotation_of, match_key, read_metadata, tidy

LARGEST_SIDECAR = 2**20  # bytes

_SIDECAR_SUFFIXES = (".txt", ".caption", ".cls", ".json")


def is_text(name: str) -> bool:
    """Return whether the file describes images: a sidecar, such as 1.txt beside 1.png, or a metadata file."""
    return suffix_of(name) in _SIDECAR_SUFFIXES or is_metadata(name)


def is_metadata(name: str) -> bool:
    """Return whether the file is a table of labels and captions, such as metadata.csv."""
    return name.rpartition("/")[2].lower() in METADATA_NAMES


class _FolderRole(NamedTuple):
    """What a folder's path says about the images in it."""

    label: str | None = None
    held_out: bool = False


class Tree:
    """The labels, captions and splits of a tree of files.

    Metadata files overrule sidecars, and those overrule the name of the subfolder.
    """

    def __init__(self, names: Sequence[str], read_text: Callable[[str], bytes], columns: Columns, findings: Findings):
        self._read_text = read_text
        self._columns = columns
        self._findings = findings

        texts = [name for name in names if is_text(name)]
        self._sidecars = {_with_lower_case_suffix(name): name for name in texts}

        images = [name for name in names if suffix_of(name) in IMAGE_SUFFIXES] or names  # scrapers drop suffixes
        self._roles = _folder_roles({posixpath.dirname(name) for name in images if not is_text(name)})

        self._metadata: dict[str, Annotation] = {}
        for name in filter(is_metadata, texts):
            content = self._read_or_report(name)
            if content is not None:
                rows = read_metadata(name, content, columns, findings)
                self._metadata |= self._match_rows(name, rows, names)

    def entry(self, name: str, prefix: str, content: Callable[[], Path | bytes | Unusable]) -> Entry:
        """Return the entry of one file, with `prefix` before its name. `content` is called only if it is needed."""
        suffix = suffix_of(name)
        if suffix in UNSUPPORTED_SUFFIXES:
            return Entry(prefix + name, Unusable(f"{suffix} files are not read; export them as JPEG or PNG"))
        folder = self._roles.get(posixpath.dirname(name), _FolderRole())
        metadata = self._metadata.get(name, Annotation())
        sidecars = self._read_sidecars(name)
        return Entry(
            prefix + name,
            content(),
            label=metadata.label or sidecars.label or folder.label,
            caption=metadata.caption or sidecars.caption,
            held_out=folder.held_out,
            expected=suffix in IMAGE_SUFFIXES,
        )

    def _match_rows(self, source: str, rows: dict[str, Annotation], names: Sequence[str]) -> dict[str, Annotation]:
        """Return the rows of the metadata file `source` by the name of the file that each describes.

        They are matched by path; failing that, by a name in any case or without its suffix, if only one file fits.
        """
        by_key = {match_key(name): name for name in names if not is_text(name)}
        all_are_exact = rows.keys() <= by_key.keys()
        by_spelling = {} if all_are_exact else _by_loose_spelling(by_key)
        matched = {}
        unmatched = []
        for key, annotation in rows.items():
            fits = by_spelling.get(key.lower()) or by_spelling.get(posixpath.basename(key).lower(), [])
            if key in by_key:
                matched[by_key[key]] = annotation
            elif len(fits) == 1 and match_key(fits[0]) not in rows:
                matched[fits[0]] = annotation
            else:
                unmatched.append(key)
        if unmatched:
            reason = f"{len(unmatched)} row(s) match no one file, such as {unmatched[0]}"
            self._findings.skipped.append((source, reason))
        return matched

    def _read_sidecars(self, name: str) -> Annotation:
        """Return the label and caption in the files beside an image. Plain text overrules JSON."""
        if not self._sidecars:
            return Annotation()
        folder, slash, base = name.rpartition("/")
        webdataset_stem = folder + slash + base.partition(".")[0]
        stems = (name, posixpath.splitext(name)[0], webdataset_stem)
        texts = {suffix: self._sidecar_text(stems, suffix) for suffix in _SIDECAR_SUFFIXES}

        from_json = Annotation()
        with suppress(ValueError, RecursionError):  # other programs keep their own JSON beside images
            record = json.loads(texts[".json"]) if texts[".json"] else None
            if isinstance(record, dict):
                from_json = annotation_of(record, self._columns)
        label = tidy(texts[".cls"]) or from_json.label
        caption = tidy(texts[".txt"] or texts[".caption"]) or from_json.caption
        return Annotation(label, caption)

    def _sidecar_text(self, stems: Sequence[str], suffix: str) -> str:
        """Return the text of the first of the stems that has a file with this suffix, or ""."""
        for stem in stems:
            if sidecar := self._sidecars.get(stem + suffix):
                return decode_text(self._read_or_report(sidecar) or b"")
        return ""

    def _read_or_report(self, name: str) -> bytes | None:
        """Return a text file's bytes, or None after recording why it is skipped."""
        try:
            return self._read_text(name)
        except (OSError, Unusable) as error:
            self._findings.skipped.append((name, getattr(error, "strerror", None) or str(error)))
            return None


def _with_lower_case_suffix(name: str) -> str:
    suffix = suffix_of(name)
    return name[: -len(suffix)] + suffix


def _by_loose_spelling(by_key: dict[str, str]) -> dict[str, list[str]]:
    """Return the names of the files by their path, their last segment and its stem, all in lower case."""
    by_spelling: dict[str, list[str]] = {}
    for key, name in by_key.items():
        base = posixpath.basename(key).lower()
        for spelling in {key.lower(), base, posixpath.splitext(base)[0]}:
            by_spelling.setdefault(spelling, []).append(name)
    return by_spelling


def _folder_roles(folders: set[str]) -> dict[str, _FolderRole]:
    """Return the class and the split of each folder.

    The class is the first folder in which paths differ. train/ beside test/ or val/ are splits, not classes.
    """
    paths = _past_common_folders({folder: folder.split("/") if folder else [] for folder in folders})
    tops = {folder: path[0].lower() for folder, path in paths.items() if path}
    has_splits = "train" in tops.values() and any(top in HELD_OUT_SPLITS for top in tops.values())
    if not has_splits:
        return {folder: _FolderRole(_class_of(path)) for folder, path in paths.items()}

    in_splits = [folder for folder, top in tops.items() if top in ("train", *HELD_OUT_SPLITS)]
    inner_paths = _past_common_folders({folder: paths[folder][1:] for folder in in_splits})
    return {
        folder: _FolderRole(_class_of(path), held_out=tops[folder] != "train") for folder, path in inner_paths.items()
    }


def _class_of(path: list[str]) -> str | None:
    return tidy(path[0]) if path else None


def _past_common_folders(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop the leading segments that all the paths share, for as long as some path has more than one."""
    while any(len(path) > 1 for path in paths.values()):
        first_segments = {tuple(path[:1]) for path in paths.values()}
        if len(first_segments) > 1:
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths
