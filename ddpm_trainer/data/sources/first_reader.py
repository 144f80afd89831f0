"""The rules of release 1 that have since been replaced. Its runs keep them, so nothing here may change.

Wherever else the two readers differ, the code asks `SourceOptions.is_first_reader`.
"""

import posixpath
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from ddpm_trainer.core.text import UTF8, marked_encoding
from ddpm_trainer.data.sources.names import match_key, tidy
from ddpm_trainer.data.sources.splits import PLAIN_HELD_OUT, Role, past_common_folders


def encoding_of(content: bytes) -> str:
    """Return the encoding by the byte order mark, else UTF-8, else Windows-1252."""
    marked = marked_encoding(content)
    encoding = marked if marked in ("utf_16", "utf_32") else UTF8
    try:
        content.decode(encoding)
    except UnicodeDecodeError:
        return "cp1252"
    return encoding


def split_of(name: str) -> str:
    """Return "test" if a word of the path names a held-out split, as in data/validation-0.parquet, or else ""."""
    for segment in PurePosixPath(name.lower()).parts:
        words = segment.replace("_", "-").split("-")
        if any(word.partition(".")[0] in PLAIN_HELD_OUT for word in words):
            return "test"
    return ""


def packed_roles(names: Collection[str]) -> dict[str, Role]:
    """Return the split of each archive, array or table."""
    has_splits = any("train" in name.lower() for name in names)
    return {name: Role(split=split_of(name) if has_splits else "") for name in names}


def folder_roles(folders: Iterable[str]) -> dict[str, Role]:
    """Return the class and the split of each folder. Splits are only train/ beside test/ or val/, at the top."""
    paths = past_common_folders({folder: folder.split("/") if folder else [] for folder in folders})
    tops = {folder: path[0].lower() for folder, path in paths.items() if path}
    has_splits = "train" in tops.values() and any(top in PLAIN_HELD_OUT for top in tops.values())
    if not has_splits:
        return {folder: Role(tidy(path[0]) if path else None) for folder, path in paths.items()}

    in_splits = [folder for folder, top in tops.items() if top in ("train", *PLAIN_HELD_OUT)]
    inner_paths = past_common_folders({folder: paths[folder][1:] for folder in in_splits})
    return {folder: Role(tidy(path[0]) if path else None, tops[folder]) for folder, path in inner_paths.items()}


def match_rows(keys: Collection[str], names: Iterable[str]) -> dict[str, str]:
    """Return the file that each row of a table describes, if there is one.

    They are matched by path; failing that, by a name in any case or without its suffix, if only one file fits.
    """
    by_key = {match_key(name): name for name in names}
    by_spelling: dict[str, list[str]] = {}
    if not all(key in by_key for key in keys):
        for key, name in by_key.items():
            base = posixpath.basename(key).lower()
            for spelling in {key.lower(), base, posixpath.splitext(base)[0]}:
                by_spelling.setdefault(spelling, []).append(name)

    matched = {}
    for key in keys:
        fits = by_spelling.get(key.lower()) or by_spelling.get(posixpath.basename(key).lower(), [])
        if key in by_key:
            matched[key] = by_key[key]
        elif len(fits) == 1 and match_key(fits[0]) not in keys:
            matched[key] = fits[0]
    return matched
