"""A tree of files, in a folder or an archive: which are images, and what each one's label and caption are."""

import json
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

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

_SIDECARS = (".txt", ".caption", ".cls", ".json")
LARGEST_SIDECAR = 2**20


def is_text(name: str) -> bool:
    return suffix_of(name) in _SIDECARS or is_metadata(name)


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_NAMES


class Tree:
    """Metadata files overrule sidecars, and those overrule the name of the subfolder."""

    def __init__(self, names: Sequence[str], read: Callable[[str], bytes], columns: Columns, findings: Findings):
        self._read, self._columns, self._findings = read, columns, findings
        texts = [name for name in names if is_text(name)]
        self._sidecars = {name[: -len(suffix_of(name))] + suffix_of(name): name for name in texts}
        images = [name for name in names if suffix_of(name) in IMAGE_SUFFIXES] or names  # scrapers drop suffixes
        self._places = _classes_and_splits({posixpath.dirname(name) for name in images if not is_text(name)})
        self._annotations: dict[str, Annotation] = {}
        for name in filter(is_metadata, texts):
            if (content := self._content(name)) is not None:
                self._annotations |= self._attach(name, read_metadata(name, content, columns, findings), names)

    def entry(self, name: str, prefix: str, content: Callable[[], Path | bytes | Unusable]) -> Entry:
        suffix = suffix_of(name)
        if suffix in UNSUPPORTED_SUFFIXES:
            return Entry(prefix + name, Unusable(f"{suffix} files are not read; export them as JPEG or PNG"))
        label, held_out = self._places.get(posixpath.dirname(name), (None, False))
        listed, beside = self._annotations.get(name, Annotation()), self._beside(name)
        label, caption = listed.label or beside.label or label, listed.caption or beside.caption
        return Entry(prefix + name, content(), label, caption, held_out, suffix in IMAGE_SUFFIXES)

    def _attach(self, source: str, rows: dict[str, Annotation], names: Sequence[str]) -> dict[str, Annotation]:
        """Match rows to files by path; failing that, by a name in any case or without its suffix, if only one fits."""
        exact = {match_key(name): name for name in names if not is_text(name)}
        loose: dict[str, list[str]] = {}
        if not rows.keys() <= exact.keys():
            for key, name in exact.items():
                base = posixpath.basename(key).lower()
                for spelling in {key.lower(), base, posixpath.splitext(base)[0]}:
                    loose.setdefault(spelling, []).append(name)
        attached, strays = {}, []
        for key, annotation in rows.items():
            fits = loose.get(key.lower()) or loose.get(posixpath.basename(key).lower(), [])
            if key in exact:
                attached[exact[key]] = annotation
            elif len(fits) == 1 and match_key(fits[0]) not in rows:
                attached[fits[0]] = annotation
            else:
                strays.append(key)
        if strays:
            self._findings.skipped.append((source, f"{len(strays)} row(s) match no one file, such as {strays[0]}"))
        return attached

    def _beside(self, name: str) -> Annotation:
        if not self._sidecars:
            return Annotation()
        folder, slash, base = name.rpartition("/")
        stems = (name, posixpath.splitext(name)[0], folder + slash + base.partition(".")[0])  # the last is WebDataset's
        texts = {}
        for suffix in _SIDECARS:
            sidecar = next((self._sidecars[stem + suffix] for stem in stems if stem + suffix in self._sidecars), None)
            texts[suffix] = decode_text(self._content(sidecar) or b"") if sidecar else ""
        recorded = Annotation()
        with suppress(ValueError, RecursionError):  # other programs keep their own JSON beside images
            if texts[".json"] and isinstance(record := json.loads(texts[".json"]), dict):
                recorded = annotation_of(record, self._columns)
        caption = tidy(texts[".txt"] or texts[".caption"]) or recorded.caption
        return Annotation(tidy(texts[".cls"]) or recorded.label, caption)

    def _content(self, name: str) -> bytes | None:
        try:
            return self._read(name)
        except (OSError, Unusable) as error:
            self._findings.skipped.append((name, getattr(error, "strerror", None) or str(error)))
            return None


def _classes_and_splits(folders: set[str]) -> dict[str, tuple[str | None, bool]]:
    """The class is the first folder in which paths differ. train/ beside test/ or val/ are splits, not classes."""
    paths = _past_common_folders({folder: folder.split("/") if folder else [] for folder in folders})
    tops = {path[0].lower() if path else "" for path in paths.values()}
    if "train" not in tops or not tops & set(HELD_OUT_SPLITS):
        return {folder: (tidy(path[0]) if path else None, False) for folder, path in paths.items()}
    splits = {folder: path for folder, path in paths.items() if path and path[0].lower() in ("train", *HELD_OUT_SPLITS)}
    inner = _past_common_folders({folder: path[1:] for folder, path in splits.items()})
    return {each: (tidy(path[0]) if path else None, splits[each][0].lower() != "train") for each, path in inner.items()}


def _past_common_folders(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    while len({tuple(path[:1]) for path in paths.values()}) == 1 and any(len(path) > 1 for path in paths.values()):
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths
