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

_TABLES, _ARRAYS = (".parquet", ".arrow"), (".npy", ".npz")


def read_parts(files: Iterable[File], columns: Columns, findings: Findings) -> list[Container]:
    loose, containers = {}, {}
    for file in files:
        if file.fault:
            findings.skipped.append((file.name, file.fault))
        elif file.name.lower().endswith((*ARCHIVE_ENDINGS, *_TABLES, *_ARRAYS)) or is_idx_images(file.name):
            containers[file.name] = file.path
        else:
            loose[file.name] = file.path
    if containers and any(suffix_of(name) in IMAGE_SUFFIXES for name in loose):
        # Most often the archive is the one that the images came out of, and reading both would double them.
        first = next(iter(containers))
        findings.notes.append(
            f"{len(containers)} archive(s), array(s) or table(s) beside the images are not read, such as {first}. "
            f"To read those instead, give --data a pattern that ends in '*{suffix_of(first)}'."
        )
        containers = {}
    if containers:  # then any text is about the containers
        loose = {name: path for name, path in loose.items() if not is_text(name)}
    parts = [_read_loose(loose, columns, findings)]
    has_splits = any("train" in name.lower() for name in containers)
    label_files = {labels_beside(Path(path)) for path in containers.values()}
    for name, path in containers.items():
        # torchvision keeps each IDX file both packed and unpacked; Hugging Face leaves the results of `map` about.
        if (name.endswith(".gz") and name.removesuffix(".gz") in containers) or Path(name).match("cache-*.arrow"):
            continue
        if Path(path) in label_files:
            continue
        try:
            found = _read_container(name, Path(path), f"{name}/" if len(containers) > 1 else "", columns, findings)
            parts += map(_held_out, found) if has_splits and names_a_held_out_split(name) else found
        except Unusable as error:
            findings.skipped.append((name, str(error)))
    return parts


def _held_out(part: Container) -> Container:
    return Container(part.count, lambda: (entry._replace(held_out=True) for entry in part.entries()), part.class_order)


def _read_container(name: str, path: Path, prefix: str, columns: Columns, findings: Findings) -> list[Container]:
    if name.lower().endswith(ARCHIVE_ENDINGS):
        return [read_archive(path, prefix, columns, findings)]
    if suffix_of(name) in _TABLES:
        return [read_table(path, prefix, columns, findings)]
    return read_arrays(path, prefix)


def _read_loose(paths: dict[str, str], columns: Columns, findings: Findings) -> Container:
    def text(name: str) -> bytes:
        limit = LARGEST_MEMBER if is_metadata(name) else LARGEST_SIDECAR
        if Path(paths[name]).stat().st_size > limit:
            raise Unusable(f"is over the limit of {limit >> 20} MiB")
        return Path(paths[name]).read_bytes()

    tree = Tree(list(paths), text, columns, findings)

    def entries() -> Iterator[Entry]:
        return (tree.entry(name, "", partial(Path, path)) for name, path in paths.items() if not is_text(name))

    return Container(sum(not is_text(name) for name in paths), entries)
