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

LARGEST_MEMBER = 512 * 2**20
MOST_MEMBERS = 10_000_000
ARCHIVE_ENDINGS = (".zip", ".cbz", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

# RuntimeError is zipfile's word for a password or an unknown method, and KeyError tarfile's for a broken link.
_FAULTS = (OSError, EOFError, RuntimeError, KeyError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]

    def read(self, limit: int = LARGEST_MEMBER) -> bytes | Unusable:
        try:
            file = self.open() if self.size <= limit else None
            content = file.read(limit + 1) if file else b""
        except _FAULTS as error:
            return Unusable(f"cannot be read from the archive: {first_line(error)}")
        return content if max(self.size, len(content)) <= limit else Unusable(f"is over the limit of {limit >> 20} MiB")


def read_archive(path: Path, prefix: str, columns: Columns, findings: Findings) -> Container:
    """Two passes, the text and then the images, since a compressed tar cannot jump back."""
    names: list[str] = []
    texts: dict[str, bytes | Unusable] = {}
    try:
        with _members(path) as members:
            for member in members:
                if len(names) == MOST_MEMBERS:
                    raise Unusable(f"is over the limit of {MOST_MEMBERS:,} members; split it into shards")
                names.append(member.name)
                if is_text(member.name):
                    texts[member.name] = member.read(LARGEST_MEMBER if is_metadata(member.name) else LARGEST_SIDECAR)
    except _FAULTS as error:
        if not names:
            raise Unusable(f"is not a readable archive: {first_line(error)}") from error
        findings.skipped.append((path.name, f"is damaged after {len(names)} members: {first_line(error)}"))

    def text(name: str) -> bytes:
        if isinstance(content := texts[name], Unusable):
            raise content
        return content

    tree = Tree(names, text, columns, findings)

    def entries() -> Iterator[Entry]:
        with _members(path) as members:
            for name, member in zip(names, members, strict=False):  # which stops short of any damage
                if not is_text(name):
                    yield tree.entry(name, prefix, member.read)

    return Container(sum(not is_text(name) for name in names), entries)


@contextmanager
def _members(path: Path) -> Iterator[Iterator[_Member]]:
    if path.suffix.lower() in (".zip", ".cbz"):
        with zipfile.ZipFile(path) as zipped:
            files = (each for each in zipped.infolist() if not each.is_dir())
            yield _tidied(_Member(_zip_name(each), each.file_size, partial(zipped.open, each)) for each in files)
    else:
        with tarfile.open(path) as tarred:
            yield _tidied(_tar_members(tarred, compressed=path.suffix.lower() != ".tar"))


def _tar_members(archive: tarfile.TarFile, compressed: bool) -> Iterator[_Member]:
    for each in archive:
        if compressed and each.size > LARGEST_MEMBER:  # even skipping it would mean inflating it
            raise Unusable(f"holds {each.name}, which is over the limit of {LARGEST_MEMBER >> 20} MiB; unpack it first")
        if each.isfile() or each.islnk() or each.issym():
            yield _Member(each.name, each.size, partial(archive.extractfile, each))


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


def _tidied(members: Iterator[_Member]) -> Iterator[_Member]:
    """Without clutter, and with names that stay below any folder that they are joined to."""
    for member in members:
        parts = [part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if parts and not any(map(is_clutter, parts)):
            yield member._replace(name="/".join(parts))
