"""A tree of files, in a folder or an archive: which are images, and each one's label, caption and split.

Masks, thumbnails and previews are *companions*: pictures that come with the images, and are not to be trained on.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, Entry, Findings, Unusable, suffix_of
from ddpm_trainer.data.sources.catalog import Catalog, Read, Sidecars, is_text
from ddpm_trainer.data.sources.metadata import Annotation
from ddpm_trainer.data.sources.names import is_paperwork, stem_of, words_of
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
_REPEAT_COUNT = re.compile(r"([1-9]\d{0,2})_\D")  # kohya's 10_zork cat

# Words that mark a companion. The sure ones are worth a note even where no original is found.
_SURE_MARKS = "mask|masklabel|segmentation|trimap|thumbnail|thumb|preview|groundtruth|gt"
_MARKS = f"{_SURE_MARKS}|seg|label|annotation|depth|alpha|matte|conditioning"
_MARK = re.compile(f"({_MARKS})s?")
_SURE_MARK = re.compile(f"({_SURE_MARKS})s?")
_ANY_MARK = re.compile(rf"{_MARKS}|\dx\d")  # a quick test, which spares most names the parsing

# Words by which an original's path may differ from its companion's: images/1.jpg and SegmentationClass/1.png.
_FILLER = re.compile(r"(image|img|photo|picture|original|input|map)s?|orig|raw|rgb|jpe?g|png|full|class|object")
_SIZE_SUFFIX = re.compile(r"[-_]\d{2,4}x\d{2,4}$")  # as in a web site's photo-150x150.jpg
_PREVIEW = re.compile(r"(preview|thumbnail|thumb|contact[-_ ]?sheet)\.\w+", re.IGNORECASE)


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
        companions = find_companions(images) if passes_over else set()

        self._sidecars = Sidecars(texts, read, spec, findings)
        self._catalog = Catalog(files, companions, read, spec, findings)
        self._catalog.read(texts, self._sidecars.of_any(files))
        listed = self._catalog.declared.keys() | self._catalog.found.keys()
        if passes_over:
            chosen = listed if spec.image_column else self._catalog.declared.keys()
            companions = (companions - chosen) | self._catalog.companions
            images = [name for name in images if name not in companions]
            tell_of_companions(companions, images, findings)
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
    counts = sorted(int(match[1]) for match in map(_REPEAT_COUNT.match, classes) if match)
    is_numbering = len(counts) > 2 and counts == list(range(1, len(counts) + 1))
    if len(counts) == len(classes) and not is_numbering:
        for name in sorted(classes):
            findings.tally(
                REPEAT_COUNTS_NOTE,
                name,
                "Repeat counts are not followed without --folder-repeats (text-to-image). A class is the whole name.",
            )


def find_companions(images: Collection[str]) -> set[str]:
    """Return the pictures whose path is another picture's with a mark added, as 1_mask.png or thumbs/1.jpg is.

    A mark alone is not enough, since mask/ may be a class beside no_mask/.
    """
    previews = {name for name in images if _PREVIEW.fullmatch(name)} if len(images) > 1 else set()
    counts = {name: _mark_count(name) for name in images}
    fewest = min(counts.values(), default=0)  # a mark in every path, as in face-masks/, says nothing
    marked = {name for name, count in counts.items() if count > fewest}
    if not marked:
        return previews
    originals = {_essence(_words(name)) for name in images if name not in marked}
    return previews | {name for name in marked if not originals.isdisjoint(_possible_originals(name))}


def tell_of_companions(companions: Collection[str], kept: Collection[str], findings: Findings) -> None:
    """Say which pictures are passed over, and which train although they are named like companions."""
    for name in sorted(companions):
        findings.tally(
            "picture(s) are passed over as masks, thumbnails or previews", name, "--use-images all trains on them."
        )
    suspects = [name for name in kept if _ANY_MARK.search(name.lower()) and _has_a_sure_mark(name)]
    if len(suspects) < len(kept):
        for name in suspects:
            findings.tally(
                "picture(s) named like masks or thumbnails are trained on, since no original was found",
                name,
                "To leave them out, give --data the images' own folder or a pattern.",
            )


def _words(name: str) -> list[str]:
    return words_of(_SIZE_SUFFIX.sub(" thumbnail", stem_of(name)))


def _mark_count(name: str) -> int:
    if not _ANY_MARK.search(name.lower()):
        return 0
    return sum(bool(_MARK.fullmatch(word)) for word in _words(name))


def _has_a_sure_mark(name: str) -> bool:
    return any(map(_SURE_MARK.fullmatch, words_of(stem_of(name))))


def _essence(words: list[str]) -> str:
    """Return what a picture's path and its companions' have in common."""
    return " ".join(word for word in words if not _MARK.fullmatch(word) and not _FILLER.fullmatch(word))


def _possible_originals(name: str) -> list[str]:
    """Return the essence of the path, and for a numbered mask such as 7_mask_2.png also that without its number."""
    words = _words(name)
    own = _words(posixpath.basename(name))
    is_numbered = len(own) > 2 and own[-1].isdecimal() and _MARK.fullmatch(own[-2])
    return [_essence(words), *([_essence(words[:-1])] if is_numbered else [])]
