"""Deciding what kind of data a list of files is."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from ddpm_trainer.data.entries import (
    IMAGE_SUFFIXES,
    Columns,
    Container,
    Entry,
    Findings,
    Unusable,
    names_a_held_out_split,
    suffix_of,
)
from ddpm_trainer.data.sources.archives import ARCHIVE_ENDINGS, LARGEST_MEMBER, read_archive
from ddpm_trainer.data.sources.arrays import is_idx_images, labels_beside, read_arrays
from ddpm_trainer.data.sources.folders import LARGEST_SIDECAR, Tree, is_metadata, is_text
from ddpm_trainer.data.sources.listing import File
from ddpm_trainer.data.sources.tables import read_table

_TABLE_SUFFIXES = (".parquet", ".arrow")
_ARRAY_SUFFIXES = (".npy", ".npz")
_PACKED_ENDINGS = (*ARCHIVE_ENDINGS, *_TABLE_SUFFIXES, *_ARRAY_SUFFIXES)

_Paths = dict[str, str]
"""The paths of files, by their names."""


def read_containers(files: Iterable[File], columns: Columns, findings: Findings) -> list[Container]:
    """Return a container of the loose files, and then those of the packed ones: archives, arrays and tables."""
    loose, packed = _loose_and_packed(files, findings)
    containers = [_read_loose(loose, columns, findings)]
    has_splits = any("train" in name.lower() for name in packed)
    label_files = {labels_beside(Path(path)) for path in packed.values()}
    for name, path in packed.items():
        if _is_redundant(name, packed) or Path(path) in label_files:
            continue
        prefix = f"{name}/" if len(packed) > 1 else ""
        try:
            found = _read_packed(name, Path(path), prefix, columns, findings)
        except Unusable as error:
            findings.skipped.append((name, str(error)))
            continue
        if has_splits and names_a_held_out_split(name):
            found = [_as_held_out(container) for container in found]
        containers += found
    return containers


def _loose_and_packed(files: Iterable[File], findings: Findings) -> tuple[_Paths, _Paths]:
    """Return the loose files and the packed files that are to be read. Loose images win over anything packed."""
    loose = {}
    packed = {}
    for file in files:
        if file.fault:
            findings.skipped.append((file.name, file.fault))
        elif file.name.lower().endswith(_PACKED_ENDINGS) or is_idx_images(file.name):
            packed[file.name] = file.path
        else:
            loose[file.name] = file.path
    if not packed:
        return loose, {}
    if any(suffix_of(name) in IMAGE_SUFFIXES for name in loose):
        # Most often the archive is the one that the images came out of, and reading both would double them.
        first = next(iter(packed))
        findings.notes.append(
            f"{len(packed)} archive(s), array(s) or table(s) beside the images are not read, such as {first}. "
            f"To read those instead, give --data a pattern that ends in '*{suffix_of(first)}'."
        )
        return loose, {}
    # Any text is about the packed files.
    return {name: path for name, path in loose.items() if not is_text(name)}, packed


def _is_redundant(name: str, packed: _Paths) -> bool:
    """Return whether a library left this file as a second copy of the data."""
    is_unpacked_too = name.endswith(".gz") and name.removesuffix(".gz") in packed  # torchvision keeps IDX files so
    is_map_result = Path(name).match("cache-*.arrow")  # Hugging Face leaves the results of `map` about
    return is_unpacked_too or is_map_result


def _as_held_out(container: Container) -> Container:
    """Return the container with every entry marked as held out."""

    def entries() -> Iterator[Entry]:
        return (entry._replace(held_out=True) for entry in container.entries())

    return Container(container.count, entries, container.class_order)


def _read_packed(name: str, path: Path, prefix: str, columns: Columns, findings: Findings) -> list[Container]:
    """Read an archive, a table or a file of arrays, as its name says."""
    if name.lower().endswith(ARCHIVE_ENDINGS):
        return [read_archive(path, prefix, columns, findings)]
    if suffix_of(name) in _TABLE_SUFFIXES:
        return [read_table(path, prefix, columns, findings)]
    return read_arrays(path, prefix)


def _read_loose(paths: _Paths, columns: Columns, findings: Findings) -> Container:
    """Return an entry for each file that is not text. The text gives them their labels and captions."""

    def read_text(name: str) -> bytes:
        path = Path(paths[name])
        limit = LARGEST_MEMBER if is_metadata(name) else LARGEST_SIDECAR
        if path.stat().st_size > limit:
            raise Unusable(f"is over the limit of {limit // 2**20} MiB")
        return path.read_bytes()

    tree = Tree(list(paths), read_text, columns, findings)

    def entries() -> Iterator[Entry]:
        for name, path in paths.items():
            if not is_text(name):
                yield tree.entry(name, "", partial(Path, path))

    count = sum(not is_text(name) for name in paths)
    return Container(count, entries)
