"""Deciding what kind of data a list of files is."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from ddpm_trainer.config.data import NO_METADATA, SourceOptions
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, Container, Entry, Findings, Unusable, suffix_of
from ddpm_trainer.data.images.value_ranges import ValueRanges
from ddpm_trainer.data.sources.archives import ARCHIVE_ENDINGS, read_archive
from ddpm_trainer.data.sources.arrays import is_idx_images, is_idx_labels, labels_beside, read_arrays, with_ranges
from ddpm_trainer.data.sources.catalog import is_metadata, is_text
from ddpm_trainer.data.sources.folders import Tree
from ddpm_trainer.data.sources.listing import File, read_file
from ddpm_trainer.data.sources.names import is_paperwork, stem_of
from ddpm_trainer.data.sources.splits import (
    Role,
    Side,
    folder_roles,
    has_both_sides,
    side_of,
    split_word,
    tell_of_lone_splits,
    tell_of_splits,
)
from ddpm_trainer.data.sources.tables import NoImages, read_table

_TABLE_SUFFIXES = (".parquet", ".arrow")
_ARRAY_SUFFIXES = (".npy", ".npz")
_PACKED_ENDINGS = (*ARCHIVE_ENDINGS, *_TABLE_SUFFIXES, *_ARRAY_SUFFIXES)

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")
_CACHE_ENDING = re.compile(r"(_\d+x\d+)?(_[a-z][a-z0-9_]*)?")  # as in kohya's 1_0512x0512_sdxl.npz for 1.png
# What libraries write beside their archives and arrays.
_BOOKKEEPING = re.compile(r"(^|/)(classes\.txt|dataset_(dict|infos?)\.json|state\.json|[^/]*_stats\.json)$")

_Paths = dict[str, str]
"""The paths of files, by their names."""


def read_containers(
    files: Iterable[File], spec: SourceOptions, ranges: ValueRanges, findings: Findings
) -> list[Container]:
    """Return a container of the loose files, and then those of the packed ones: archives, arrays and tables."""
    loose, packed = _loose_and_packed(files, findings)
    loose_spec = spec
    if packed:
        texts = {name: path for name, path in loose.items() if is_text(name)}  # these are about the packed files
        loose = {name: path for name, path in loose.items() if name not in texts and not is_idx_labels(name)}
        loose_spec = spec.but(metadata=NO_METADATA, use_images="all")
        spec = _with_table_beside(spec, texts, packed, findings)
    containers = [_read_loose(loose, loose_spec, findings), *_read_all_packed(packed, spec, findings)]
    tell_of_splits(spec, findings)
    return with_ranges(containers, ranges, findings)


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
    stems = {stem_of(name) for name in loose if suffix_of(name) in IMAGE_SUFFIXES} if packed else set()
    if not stems:
        return loose, packed

    for name, path in packed.items():
        if is_metadata(name):
            loose[name] = path
        elif suffix_of(name) in _ARRAY_SUFFIXES and _belongs_to_an_image(name, stems):
            findings.tally("array(s) named after an image are not read, as another program's cache", name)
        else:
            # Most often the archive is the one that the images came out of, and reading both would double them.
            advice = f"To read those instead, give --data a pattern that ends in '*{suffix_of(name)}'."
            findings.tally("archive(s), array(s) or table(s) beside the images are not read", name, advice)
    return loose, {}


def _belongs_to_an_image(name: str, stems: Collection[str]) -> bool:
    stem = stem_of(name)
    cuts = [len(stem), *(place for place, character in enumerate(stem) if character == "_")]
    return any(stem[:cut] in stems and _CACHE_ENDING.fullmatch(stem, cut) for cut in cuts)


def _with_table_beside(spec: SourceOptions, texts: _Paths, packed: _Paths, findings: Findings) -> SourceOptions:
    """Return the spec with the path of a chosen table that lies beside the archives, and name the unread text."""
    has_archives = any(name.lower().endswith(ARCHIVE_ENDINGS) for name in packed)
    if spec.metadata is None:
        advice = "--metadata NAME reads one for the images in the archives." if has_archives else ""
        for name in texts:
            if not is_paperwork(name) and not _BOOKKEEPING.search(name):
                findings.tally("text file(s) beside the archives, arrays or tables are not read", name, advice)
    elif spec.metadata != NO_METADATA and not has_archives:
        findings.skipped.append((f"--metadata {spec.metadata}", "is for image files, and not for arrays or tables"))
    elif spec.metadata in texts:
        return spec.but(metadata=str(Path(texts[spec.metadata]).absolute()))
    return spec


def _read_loose(paths: _Paths, spec: SourceOptions, findings: Findings) -> Container:
    """Return an entry for each file that is not text. The text gives them their labels and captions."""
    tree = Tree(list(paths), lambda name, limit: read_file(paths[name], limit), spec, findings)

    def entries() -> Iterator[Entry]:
        for name, path in paths.items():
            if tree.wants(name):
                yield tree.entry(name, "", partial(Path, path))

    return Container(tree.count, entries)


def _read_all_packed(packed: _Paths, spec: SourceOptions, findings: Findings) -> Iterator[Container]:
    label_files = {labels_beside(Path(path)) for path in packed.values()}
    names = [name for name, path in packed.items() if not _is_redundant(name, packed) and Path(path) not in label_files]
    roles = _packed_roles(names, spec, findings)
    for name in names:
        label, split = roles[name]
        findings.splits.add(split)
        side = side_of(split, spec)
        if side is Side.LEFT_OUT:
            continue
        try:
            found = _read_packed(name, Path(packed[name]), f"{name}/" if len(packed) > 1 else "", spec, findings)
        except Unusable as error:
            if isinstance(error, NoImages) and f"{stem_of(name)}.tar" in packed:  # img2dataset writes these
                findings.tally("table(s) without images are not read, as the index of a shard", name)
            else:
                findings.skipped.append((name, str(error)))
            continue
        for container in found:
            yield _in_role(container, label, held_out=side is Side.HELD_OUT)


def _packed_roles(names: Collection[str], spec: SourceOptions, findings: Findings) -> dict[str, Role]:
    """Return the split of each packed file, by its name or its folder, and for arrays the folder's class."""
    titles = {name: _SHARD_NUMBER.sub("", posixpath.basename(name).partition(".")[0]) for name in names}
    paths = {name: posixpath.join(posixpath.dirname(name), split_word(titles[name]) or titles[name]) for name in names}
    are_tables = all(suffix_of(name) in _TABLE_SUFFIXES for name in names)  # Hugging Face names every split
    by_path = folder_roles(paths.values(), spec, declared=are_tables)
    by_folder = folder_roles(map(posixpath.dirname, names), spec)
    has_classes = len({role.label for role in by_folder.values()} - {None}) > 1
    has_splits = has_both_sides(names)

    roles = {}
    for name in names:
        is_in_a_class = has_classes and suffix_of(name) in _ARRAY_SUFFIXES
        label = by_folder[posixpath.dirname(name)].label if is_in_a_class else None
        roles[name] = Role(label, by_path[paths[name]].split or (split_word(name) if has_splits else ""))
    if not all(map(split_word, names)):
        tell_of_lone_splits([name for name in names if not roles[name].split], spec, findings)
    return roles


def _is_redundant(name: str, packed: _Paths) -> bool:
    """Return whether a library left this file as a second copy of the data."""
    is_unpacked_too = name.endswith(".gz") and name.removesuffix(".gz") in packed  # torchvision keeps IDX files so
    is_map_result = Path(name).match("cache-*.arrow")  # Hugging Face leaves the results of `map` about
    return is_unpacked_too or is_map_result


def _in_role(container: Container, label: str | None, *, held_out: bool) -> Container:
    """Return the container with a label for the entries that have none, and with all held out if it is."""

    def in_role(_: int, entry: Entry) -> Entry:
        return entry._replace(label=label if entry.label is None else entry.label, held_out=entry.held_out or held_out)

    return container.with_each(in_role) if label or held_out else container


def _read_packed(name: str, path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> list[Container]:
    """Read an archive, a table or a file of arrays, as its name says."""
    if name.lower().endswith(ARCHIVE_ENDINGS):
        return [read_archive(path, prefix, spec, findings)]
    if suffix_of(name) in _TABLE_SUFFIXES:
        return [read_table(path, prefix, spec, findings)]
    return read_arrays(path, prefix, spec, findings)
