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

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.core.text import DOS_CODE_PAGES, UTF8, encoding_of, is_utf8
from ddpm_trainer.data.entries import Container, Entry, Findings, Unusable, raise_machine_fault
from ddpm_trainer.data.sources.catalog import LARGEST_SIDECAR, LARGEST_TABLE, is_metadata, is_text
from ddpm_trainer.data.sources.folders import Tree
from ddpm_trainer.data.sources.listing import is_clutter, over_the_limit
from ddpm_trainer.errors import first_line

LARGEST_MEMBER = 512 * 2**20  # bytes
MOST_MEMBERS = 10_000_000
ARCHIVE_ENDINGS = (".zip", ".cbz", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_ZIP_SUFFIXES = (".zip", ".cbz")
_ZIP_UTF8_FLAG = 0x800
_EVERY_BYTE = "latin-1"  # it reads any name, and gives the same bytes back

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
            raise_machine_fault(error, self.name)
            return Unusable(f"cannot be read from the archive: {first_line(error)}")
        if max(self.size, len(content)) > limit:
            return over_the_limit(limit)
        return content


def read_archive(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> Container:
    """Return the entries of an archive, with `prefix` before their names.

    It takes two passes, the text and then the images, since a compressed tar cannot jump back.
    """
    names, texts = _read_names_and_texts(path, spec, findings)

    def read_text(name: str, limit: int) -> bytes:
        content = texts[name]
        if isinstance(content, Unusable):
            raise content
        if len(content) > limit:
            raise over_the_limit(limit)
        return content

    tree = Tree(names, read_text, spec, findings)

    def entries() -> Iterator[Entry]:
        with _open_members(path, spec, Findings()) as members:  # the first pass has told of the names
            for name, member in zip(names, members, strict=False):  # which stops short of any damage
                if tree.wants(name):
                    yield tree.entry(name, prefix, member.read)

    return Container(tree.count, entries)


def read_zip_member(archive: zipfile.ZipFile, name: str) -> bytes | Unusable:
    """Return the content of one member, or the reason why not."""
    return _Member(name, 0, partial(archive.open, name)).read()


def _read_names_and_texts(
    path: Path, spec: SourceOptions, findings: Findings
) -> tuple[list[str], dict[str, bytes | Unusable]]:
    """Return the names of the members up to any damage, and the content of those that are text."""
    names: list[str] = []
    texts: dict[str, bytes | Unusable] = {}
    room = LARGEST_TABLE  # for all the text together that is too large for a sidecar, and so may be a table
    try:
        with _open_members(path, spec, findings) as members:
            for member in members:
                if len(names) == MOST_MEMBERS:
                    raise Unusable(f"is over the limit of {MOST_MEMBERS:,} members; split it into shards")
                names.append(member.name)
                if is_metadata(member.name):
                    texts[member.name] = member.read(LARGEST_TABLE)
                elif is_text(member.name):
                    is_large = LARGEST_SIDECAR < member.size <= room
                    texts[member.name] = member.read(member.size if is_large else LARGEST_SIDECAR)
                    room -= member.size if is_large else 0
    except _FAULTS as error:
        raise_machine_fault(error, path)
        if not names:
            raise Unusable(f"is not a readable archive: {first_line(error)}") from error
        findings.skipped.append((path.name, f"is damaged after {len(names)} members: {first_line(error)}"))
    return names, texts


@contextmanager
def _open_members(path: Path, spec: SourceOptions, findings: Findings) -> Iterator[Iterator[_Member]]:
    """Open a zip or tar archive, and yield an iterator over its files."""
    suffix = path.suffix.lower()
    if suffix in _ZIP_SUFFIXES:
        with _open_zip(path, _encoding_of_names(path, spec, findings)) as zipped:
            files = (info for info in zipped.infolist() if not info.is_dir())
            yield _tidied(_Member(info.filename, info.file_size, partial(zipped.open, info)) for info in files)
    else:
        with tarfile.open(path) as tarred:
            yield _tidied(_tar_members(tarred, compressed=suffix != ".tar"))


def _encoding_of_names(path: Path, spec: SourceOptions, findings: Findings) -> str:
    """Return the encoding of the names that a zip does not flag as UTF-8. Many programs leave the flag out."""
    with zipfile.ZipFile(path, metadata_encoding=_EVERY_BYTE) as zipped:
        names = [info.orig_filename for info in zipped.infolist() if not info.flag_bits & _ZIP_UTF8_FLAG]
    written = [name.encode(_EVERY_BYTE) for name in names if not name.isascii()]
    together = b"\n".join(written)
    encoding = encoding_of(together, None if is_utf8(together) else spec.text_encoding, DOS_CODE_PAGES)
    findings.detect(text_encoding=None if encoding == UTF8 else encoding)
    for name in written if encoding != UTF8 else ():
        what = f"name(s) in a zip are not UTF-8, and are read as {encoding}"
        findings.tally(what, name.decode(encoding, errors="replace"), "If that garbles them, give --text-encoding.")
    return encoding


def _open_zip(path: Path, encoding: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding=encoding)
    except UnicodeDecodeError as error:
        raise Unusable(f"has a name that is not {encoding}; give --text-encoding, or unpack it first") from error


def _tar_members(archive: tarfile.TarFile, *, compressed: bool) -> Iterator[_Member]:
    """Yield the files and links of a tar. A compressed one is refused at its first member that is too large."""
    for info in archive:
        if compressed and info.size > LARGEST_MEMBER:  # even skipping it would mean inflating it
            raise Unusable(
                f"holds {info.name}, which is over the limit of {LARGEST_MEMBER // 2**20} MiB; unpack it first"
            )
        if info.isfile() or info.islnk() or info.issym():
            yield _Member(info.name, info.size, partial(archive.extractfile, info))


def _tidied(members: Iterator[_Member]) -> Iterator[_Member]:
    """Yield the members that are not clutter, with names that stay below any folder that they are joined to."""
    for member in members:
        segments = member.name.replace("\\", "/").split("/")
        segments = [segment for segment in segments if segment not in ("", ".", "..")]
        if segments and not any(map(is_clutter, segments)):
            yield member._replace(name="/".join(segments))
