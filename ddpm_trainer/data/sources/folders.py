"""A tree of files, in a folder or an archive: which are images, and each one's label, caption and split."""

import posixpath
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, Entry, Findings, Unusable, suffix_of
from ddpm_trainer.data.sources.catalog import Catalog, Read, Sidecars, is_text
from ddpm_trainer.data.sources.companions import (
    REPEAT_COUNT,
    find_by_products,
    find_companions,
    is_named_like_a_mask,
    tell_of_companions,
)
from ddpm_trainer.data.sources.metadata import Annotation
from ddpm_trainer.data.sources.names import is_paperwork
from ddpm_trainer.data.sources.splits import (
    Role,
    Side,
    folder_roles,
    has_both_sides,
    side_of,
    split_word,
    tell_of_lone_splits,
)

_NOTHING = Annotation()
_NO_ROLE = Role()
REPEAT_COUNTS_NOTE = "folder(s) seem to begin with a repeat count"


class Tree:
    """The images of a tree of files, with their labels, captions and splits.

    A declared table overrules sidecars, those overrule any other table, and that overrules the folders' names.
    """

    def __init__(self, names: Sequence[str], read: Read, spec: SourceOptions, findings: Findings) -> None:
        self._spec = spec
        self._findings = findings
        self._side_of = cache(partial(side_of, spec=spec))

        texts = dict.fromkeys(name for name in names if is_text(name))
        files = [name for name in names if name not in texts]
        images = [name for name in names if suffix_of(name) in IMAGE_SUFFIXES] or files  # scrapers drop suffixes
        passes_over = spec.use_images != "all"
        companions = find_companions(images, as_release_2=spec.guesses_as_release_2) if passes_over else set()

        self._sidecars = Sidecars(texts, read, spec, findings)
        self._catalog = Catalog(files, companions, read, spec, findings)
        self._catalog.read(texts, self._sidecars.of_any(files))
        listed = self._catalog.declared.keys() | self._catalog.found.keys()
        if passes_over:
            chosen = listed if spec.image_column else self._catalog.declared.keys()
            companions = (companions - chosen) | self._catalog.companions
            images = [name for name in images if name not in companions]
            inputs = {row.input for row in (self._catalog.found | self._catalog.declared).values()}
            tell_of_companions(companions - inputs, images, findings)
            if not spec.guesses_as_release_2:
                companions |= find_by_products([name for name in images if name not in chosen], findings)
            if spec.use_images == "masks":
                masks = set(filter(is_named_like_a_mask, companions))
                images, companions = sorted(masks), set(files) - masks
            images = [name for name in images if name not in companions]
            if images and spec.use_images == "auto":
                findings.detect(use_images="auto" if companions else "all")
        unlisted = {name for name in images if name not in listed} if spec.use_images == "listed" else set()
        images = [name for name in images if name not in unlisted]

        self._roles = self._folder_roles(images)
        self._has_splits_in_names = self._are_named_after_splits(images)
        findings.splits.update(map(self._split_of, images))
        left_out = {name for name in images if self._side_of(self._split_of(name)) is Side.LEFT_OUT}
        self._found_labels = self._labels_of_found_tables(images)

        self._passed_over = texts.keys() | companions | unlisted | left_out
        self.count = sum(name not in left_out and not is_paperwork(name) for name in images)
        """The number of files that look like images to be read."""
        self._tell_of_unlisted(images, listed, unlisted)

    def wants(self, name: str) -> bool:
        """Return whether a file is to be tried as an image."""
        return name not in self._passed_over

    def entry(self, name: str, prefix: str, content: Callable[[], Path | bytes | Unusable]) -> Entry:
        """Return the entry of one file, with `prefix` before its name. `content` is called only if it is needed."""
        suffix = suffix_of(name)
        if suffix in UNSUPPORTED_SUFFIXES:
            return Entry(prefix + name, Unusable(f"{suffix} files are not read; export them as JPEG or PNG"))
        declared = self._catalog.declared.get(name, _NOTHING)
        sidecars = self._sidecars.annotation(name)
        found = self._catalog.found.get(name, _NOTHING)
        of_input = declared.input or found.input
        return Entry(
            prefix + name,
            content(),
            label=declared.label or sidecars.label or self._guessed_label(name, found.label),
            caption=declared.caption or sidecars.caption or found.caption,
            held_out=self._side_of(self._split_of(name)) is Side.HELD_OUT,
            expected=suffix in IMAGE_SUFFIXES,
            input_name=(prefix + of_input if of_input else "") if self._spec.condition_column else None,
            group=declared.group or sidecars.group or found.group,
        )

    def _folder_roles(self, images: Collection[str]) -> dict[str, Role]:
        roles = folder_roles(set(map(posixpath.dirname, images)), self._spec)
        tell_of_lone_splits({role.label or "" for role in roles.values() if not role.split}, self._spec, self._findings)
        _tell_of_repeat_counts({role.label for role in roles.values() if role.label}, self._findings)
        return roles

    def _labels_of_found_tables(self, images: Collection[str]) -> set[str]:
        """Return the classes in undeclared tables. A few rows do not displace folders that tell classes apart."""
        labels = [row.label for row in self._catalog.found.values() if row.label]
        if not labels:
            return set()
        training = sum(self._side_of(self._split_of(name)) is Side.TRAINING for name in images)
        if 2 * len(labels) >= training or len({role.label for role in self._roles.values()} - {None}) < 2:
            return set(labels)
        self._findings.notes.append(
            "Few images have a label in a table, so folders give the classes. --metadata overrules."
        )
        return set()

    def _guessed_label(self, name: str, in_a_table: str | None) -> str | None:
        """Return an undeclared table's class, or the folder's. Beside a table's classes, other folders are shards."""
        of_folder = self._roles.get(posixpath.dirname(name), _NO_ROLE).label
        if not self._found_labels:
            return of_folder
        return in_a_table or (of_folder if of_folder in self._found_labels else None)

    def _are_named_after_splits(self, images: Collection[str]) -> bool:
        """Return whether every file's own name has its split, as train_0001.jpg and test_0001.jpg have."""
        if not self._spec.splits or not all(split_word(posixpath.basename(name)) for name in images):
            return False
        if found := has_both_sides(map(posixpath.basename, images)):
            self._findings.notes.append("The files' names are taken to give their splits. --no-splits overrules.")
        return found

    def _split_of(self, name: str) -> str:
        folder, _, base = name.rpartition("/")
        return (
            self._catalog.declared.get(name, _NOTHING).split
            or self._catalog.found.get(name, _NOTHING).split
            or self._roles.get(folder, _NO_ROLE).split
            or (split_word(base) if self._has_splits_in_names else "")
        )

    def _tell_of_unlisted(self, images: Collection[str], listed: Collection[str], unlisted: Collection[str]) -> None:
        for name in sorted(unlisted):
            self._findings.tally("image(s) have no row of metadata, and --use-images listed leaves them out", name)
        for name in images if listed else ():
            if name not in listed and self._side_of(self._split_of(name)) is Side.TRAINING:
                advice = "--use-images listed leaves them out."
                self._findings.tally("image(s) have no row of metadata, and are trained on", name, advice)


def _tell_of_repeat_counts(classes: Collection[str], findings: Findings) -> None:
    """Say so if the folders are named as for kohya's scripts. Numbers that run 1, 2, 3 only put classes in order."""
    counts = sorted(int(match[1]) for match in map(REPEAT_COUNT.match, classes) if match)
    is_numbering = len(counts) > 2 and counts == list(range(1, len(counts) + 1))
    if len(counts) == len(classes) and not is_numbering:
        for name in sorted(classes):
            findings.tally(
                REPEAT_COUNTS_NOTE,
                name,
                "Repeat counts are not followed without --folder-repeats (text-to-image). A class is the whole name.",
            )
