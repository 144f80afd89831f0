"""The names of files, labels and columns, which people and systems spell in many ways."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache

from ddpm_trainer.data.entries import IMAGE_SUFFIXES, suffix_of

_INVISIBLE = re.compile(r"[\0\ufeff\u200b]|\x1b\[[0-9;]*m")  # padding, marks and terminal colours
_WORD = re.compile(r"t10k|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_A-Za-z]+")
_PAPERWORK = re.compile(r"(^|/)(readme|licen[cs]e|notice|copying|citation|changelog)[^/]*$", re.IGNORECASE)
_CAPTION_NUMBER = re.compile(r"#\d+$")  # Flickr8k's a.jpg#0


def tidy(text: str) -> str:
    """Return the text in NFC, without invisible characters, and with single spaces between its words."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFC", text))
    return " ".join(visible.split())


def match_key(name: str) -> str:
    """Return a key that is equal for the spellings that one file's name has on different systems."""
    return posixpath.normpath(tidy(name).replace("\\", "/"))


def words_of(name: str) -> list[str]:
    """Return the words and numbers of a name in lower case. seg_train, segTrain and "seg train" have the same."""
    return [word.lower() for word in _WORD.findall(name)]


def stem_of(name: str) -> str:
    """Return the path without its last suffix."""
    return posixpath.splitext(name)[0]


def is_paperwork(name: str) -> bool:
    """Return whether the file is a README, a licence or the like, which nobody expects to be read."""
    return bool(_PAPERWORK.search(name))


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Return the letters and digits of a column's name, in lower case."""
    return re.sub(r"[\W_]", "", column).lower()


def pick_column(names: Iterable[str], chosen: str | None, usual: Iterable[str] = ()) -> str | None:
    """Return the column that the user chose, or without a choice the first of the usual ones, if it is in `names`.

    Case and spacing do not matter.
    """
    by_plain_name = {plain_name(name): name for name in names}
    candidates = [plain_name(chosen)] if chosen else usual
    for candidate in candidates:
        if candidate in by_plain_name:
            return by_plain_name[candidate]
    return None


class FileIndex:
    """Finds the file that a table means, though it may write another case, no suffix, or a path from another root."""

    def __init__(self, names: Collection[str], exact_only: Collection[str] = ()) -> None:
        """Index the files. Those in `exact_only` are found by their whole path alone."""
        self._names = names
        self._exact_only = exact_only

    def exact(self, path: str) -> str | None:
        """Return the file at this very path."""
        return self._by_key.get(match_key(path))

    def alike(self, path: str) -> list[str]:
        """Return the files that share the longest ending with the path."""
        key = _CAPTION_NUMBER.sub("", match_key(path).lower())
        return next(filter(None, map(self._by_ending.get, _endings(key))), [])

    def names_an_image(self, cell: object) -> bool:
        """Return whether a cell is clearly an image's name. A bare number is not: it may as well be a class."""
        if not isinstance(cell, str):
            return False
        cell = cell.strip()
        return suffix_of(cell) in IMAGE_SUFFIXES or (not cell.isdecimal() and bool(self.alike(cell)))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {match_key(name): name for name in self._names}

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        by_ending: dict[str, list[str]] = {}
        for key, name in self._by_key.items():
            if name not in self._exact_only:
                for ending in {*_endings(key.lower()), *_endings(stem_of(key.lower()))}:
                    by_ending.setdefault(ending, []).append(name)
        return by_ending


def _endings(path: str) -> list[str]:
    """Return a/b/c, b/c and c."""
    segments = path.split("/")
    return ["/".join(segments[first:]) for first in range(len(segments))]
