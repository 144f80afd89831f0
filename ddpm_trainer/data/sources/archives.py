"""Zip and tar archives, WebDataset shards among them, read in place and front to back."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from ddpm_trainer.data.entries import Columns, Container, Entry, Findings, Unusable
from ddpm_trainer.data.sources.folders import LARGEST_SIDECAR, Tree, is_metadata, is_text
from ddpm_trainer.data.sources.listing import is_clutter
from ddpm_trainer.errors import first_line

LARGEST_MEMBER = 512 * 2**20  # bytes
MOST_MEMBERS = 10_000_000
ARCHIVE_ENDINGS = (".zip", ".cbz", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_ZIP_SUFFIXES = (".zip", ".cbz")
_ZIP_UTF8_FLAG = 0x800

# RuntimeError is zipfile's word for a password or an unknown method, and KeyError tarfile's for a broken link.
_FAULTS = (OSError, EOFError, RuntimeError, KeyError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


class _Member(NamedTuple):
    """One file in an archive."""

    name: str
    size: int
    """The number of bytes that it claims to have."""
    open: Callable[[], IO[bytes] | None]

    def read(self, limit: int = LARGEST_MEMBER) -> bytes | Unusable:
        """Return the content, or the reason why not. Both the claimed and the true size must be within `limit`."""
        try:
            file = self.open() if self.size <= limit else None
            content = file.read(limit + 1) if file else b""
        except _FAULTS as error:
            return Unusable(f"cannot be read from the archive: {first_line(error)}")
        if max(self.size, len(content)) > limit:
            return Unusable(f"is over the limit of {limit // 2**20} MiB")
        return content


def read_archive(path: Path, prefix: str, columns: Columns, findings: Findings) -> Container:
    """Return the entries of an archive, with `prefix` before their names.

    It takes two passes, the text and then the images, since a compressed tar cannot jump back.
    """
    names, texts = _read_names_and_texts(path, findings)

    def read_text(name: str) -> bytes:
        content = texts[name]
        if isinstance(content, Unusable):
            raise content
        return content

    tree = Tree(names, read_text, columns, findings)

    def entries() -> Iterator[Entry]:
        with _open_members(path) as members:
            for name, member in zip(names, members, strict=False):  # which stops short of any damage
                if not is_text(name):
                    yield tree.entry(name, prefix, member.read)

    count = sum(not is_text(name) for name in names)
    return Container(count, entries)


def _read_names_and_texts(path: Path, findings: Findings) -> tuple[list[str], dict[str, bytes | Unusable]]:
    """Return the names of the members up to any damage, and the content of those that are text."""
    names: list[str] = []
    texts: dict[str, bytes | Unusable] = {}
    try:
        with _open_members(path) as members:
            for member in members:
                if len(names) == MOST_MEMBERS:
                    raise Unusable(f"is over the limit of {MOST_MEMBERS:,} members; split it into shards")
                names.append(member.name)
                if is_text(member.name):
                    limit = LARGEST_MEMBER if is_metadata(member.name) else LARGEST_SIDECAR
                    texts[member.name] = member.read(limit)
    except _FAULTS as error:
        if not names:
            raise Unusable(f"is not a readable archive: {first_line(error)}") from error
        findings.skipped.append((path.name, f"is damaged after {len(names)} members: {first_line(error)}"))
    return names, texts


@contextmanager
def _open_members(path: Path) -> Iterator[Iterator[_Member]]:
    """Open a zip or tar archive, and yield an iterator over its files."""
    suffix = path.suffix.lower()
    if suffix in _ZIP_SUFFIXES:
        with zipfile.ZipFile(path) as zipped:
            yield _tidied(_zip_members(zipped))
    else:
        with tarfile.open(path) as tarred:
            yield _tidied(_tar_members(tarred, compressed=suffix != ".tar"))


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for info in archive.infolist():
        if not info.is_dir():
            yield _Member(_zip_name(info), info.file_size, partial(archive.open, info))


def _tar_members(archive: tarfile.TarFile, *, compressed: bool) -> Iterator[_Member]:
    """Yield the files and links of a tar. A compressed one is refused at its first member that is too large."""
    for info in archive:
        if compressed and info.size > LARGEST_MEMBER:  # even skipping it would mean inflating it
            raise Unusable(
                f"holds {info.name}, which is over the limit of {LARGEST_MEMBER // 2**20} MiB; unpack it first"
            )
        if info.isfile() or info.islnk() or info.issym():
            yield _Member(info.name, info.size, partial(archive.extractfile, info))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Return a member's name, read as UTF-8 if it can be.

    Many programs write UTF-8 without setting the flag that says so.
    """
    if info.flag_bits & _ZIP_UTF8_FLAG:
        return info.filename
    try:
        return info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _tidied(members: Iterator[_Member]) -> Iterator[_Member]:
    """Yield the members that are not clutter, with names that stay below any folder that they are joined to."""
    for member in members:
        segments = member.name.replace("\\", "/").split("/")
        segments = [segment for segment in segments if segment not in ("", ".", "..")]
        if segments and not any(map(is_clutter, segments)):
            yield member._replace(name="/".join(segments))
