"""Data as kohya's trainers lay it out: a project folder with img/ and reg/, or a dataset.toml that names folders."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.config.toml import read_toml
from ddpm_trainer.data.captioned import RepeatFolder, repeat_folder_of
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, suffix_of
from ddpm_trainer.errors import TrainerError, some_of

_FOLDER_KEYS = ("image_dir", "image_directory")  # sd-scripts' and musubi-tuner's
_OF_A_SUBSET = {*_FOLDER_KEYS, "num_repeats", "class_tokens", "is_reg"}
_SETTINGS = {
    "resolution": "image_size",
    "batch_size": "batch_size",
    "enable_bucket": "buckets",
    "flip_aug": "flip",
    "shuffle_caption": "shuffle_tags",
    "keep_tokens": "keep_tags",
    "caption_dropout_rate": "condition_dropout",
    "alpha_mask": "loss_mask",
    "enable_wildcard": "caption_lines",
}
"""Our setting for each of that file's."""
_ALWAYS_FOLLOWED = {"caption_extension": (".txt", ".caption"), "keep_tokens_separator": ("|||",)}


class Subset(NamedTuple):
    """A folder of images."""

    folder: Path
    repeats: int
    class_tokens: str
    """The caption of those that have none."""


@dataclass(frozen=True)
class Subsets:
    """Some folders as one set of data."""

    members: Sequence[Subset]

    @property
    def location(self) -> str:
        """What --data takes for them: the one folder, or a pattern."""
        if len(folders := self._outermost) == 1:
            return str(folders[0])
        root, paths = _escaped(self._root), [_escaped(folder.relative_to(self._root)) for folder in folders]
        return f"{root}/{{{','.join(paths)}}}"

    def folder_of(self, name: str) -> RepeatFolder:
        """Return what is said of the folder of an image, by its name in that data."""
        around = filter(None, map(self._by_folder.get, (self._root / name).parents))
        return next(around, RepeatFolder(1, ""))  # the pattern may fit the name of another folder too

    @cached_property
    def _by_folder(self) -> dict[Path, RepeatFolder]:
        return {each.folder: RepeatFolder(each.repeats, each.class_tokens) for each in reversed(self.members)}

    @cached_property
    def _outermost(self) -> list[Path]:
        folders = {subset.folder for subset in self.members}
        return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))

    @cached_property
    def _root(self) -> Path:
        """What the names of the images are relative to."""
        folders = self._outermost
        return folders[0] if len(folders) == 1 else Path(os.path.commonpath([folder.parent for folder in folders]))


class Project(NamedTuple):
    """What a project folder or a dataset.toml says."""

    path: Path
    subject: Subsets
    regularisation: Subsets | None
    """Images of the subject's kind, which are DreamBooth's class images."""
    settings: FlatSettings
    """Under our names, and not yet checked."""
    notes: Sequence[str] = ()

    def describe(self) -> Iterator[str]:
        yield f"{self.path.name} is a kohya project. A text-to-image fine-tune takes these folders:"
        for role, subsets in (("images", self.subject), ("class images, not checked here", self.regularisation)):
            for folder, repeats, class_tokens in subsets.members if subsets else ():
                caption = f", and {class_tokens!r} for any without a caption" if class_tokens else ""
                yield f"  {folder}: {role}, with {repeats} repeat(s){caption}"
        yield from self.notes


def read_project(location: str | None) -> Project | None:
    """Return the project at a location of data, if that is one."""
    path = Path(location or "").absolute()
    if location and path.suffix.lower() == ".toml":
        return _read_dataset_toml(path)
    if not (location and path.is_dir()):
        return None
    inside = {child.name.lower(): child for child in path.iterdir() if child.is_dir()}
    names = ("img", "image", "images") if inside.keys() & {"reg", "model", "log"} else ("img",)
    subject = next((found for name in names if name in inside and (found := _repeat_folders(inside[name]))), None)
    if not subject:
        return None
    regularisation = _repeat_folders(inside["reg"]) if "reg" in inside else []
    if "reg" in inside and not regularisation and _has_images(inside["reg"]):
        regularisation = [Subset(inside["reg"], 1, "")]
    return Project(path, Subsets(subject), Subsets(regularisation) if regularisation else None, {})


def _repeat_folders(parent: Path) -> list[Subset]:
    named = ((folder, repeat_folder_of(f"{folder.name}/image")) for folder in sorted(parent.iterdir()))
    return [Subset(folder, *said) for folder, said in named if said and _has_images(folder)]


def _has_images(folder: Path) -> bool:
    return any(suffix_of(path.name) in IMAGE_SUFFIXES for path in folder.rglob("*"))


def _escaped(path: Path) -> str:
    return re.sub("[{,}]", "?", glob.escape(path.as_posix()))


def _read_dataset_toml(path: Path) -> Project:
    try:
        tables = list(_tables_of_subsets(read_toml(path)))
    except (TypeError, AttributeError) as error:
        raise TrainerError(f"{path} must have [[datasets]] and [[datasets.subsets]], with double brackets.") from error
    of_subject = [table for table in tables if not table.get("is_reg")]
    if not of_subject:
        raise TrainerError(f"{path} has no [[datasets.subsets]] with an image_dir. A file of flags goes to --config.")
    regularisation = [_subset_of(table, path) for table in tables if table.get("is_reg")]

    stated = {key: value for table in reversed(of_subject) for key, value in table.items()}
    notes = []
    if differing := [key for key in _SETTINGS if any(table.get(key) != stated.get(key) for table in of_subject)]:
        notes.append(f"The subsets of {path.name} differ in {some_of(differing)}. The first value holds for all.")
    unknown = sorted(stated.keys() - _SETTINGS.keys() - _OF_A_SUBSET)
    if unread := [key for key in unknown if stated[key] not in _ALWAYS_FOLLOWED.get(key, ())]:
        notes.append(f"These keys of {path.name} are not read: {some_of(unread)}.")
    settings = {ours: stated[key] for key, ours in _SETTINGS.items() if key in stated}
    if isinstance(size := settings.get("image_size"), list):
        settings["image_size"] = size[::-1]  # theirs is the width and the height
    if settings.pop("caption_lines", None):
        settings["caption_lines"] = "random"
    subject = Subsets([_subset_of(table, path) for table in of_subject])
    return Project(path, subject, Subsets(regularisation) if regularisation else None, settings, notes)


def _tables_of_subsets(file: FlatSettings) -> Iterator[dict[str, Any]]:
    """Yield each subset's keys, over those of its dataset, over the general ones."""
    for dataset in file.get("datasets", ()):
        for subset in dataset.get("subsets", [{}]):
            table = file.get("general", {}) | dataset | subset
            yield {key: value for key, value in table.items() if key != "subsets"}


def _subset_of(table: dict[str, Any], file: Path) -> Subset:
    written = next((str(table[key]) for key in _FOLDER_KEYS if key in table), None)
    if written is None:
        raise TrainerError(f"A subset of {file} has no image_dir.")
    folder = Path(written.replace("\\", "/")).expanduser()
    # kohya's scripts read a relative path from the working folder, and people also write it from the file's.
    places = [Path(os.path.abspath(place)) for place in (file.parent / folder, folder)]  # noqa: PTH100 - keeps links
    if not (found := next(filter(Path.is_dir, places), None)):
        raise TrainerError(f"{file} names the folder {written}, which does not exist.")
    if not isinstance(repeats := table.get("num_repeats", 1), int):
        raise TrainerError(f"num_repeats in {file} must be a whole number, and is {repeats!r}.")
    return Subset(found, repeats, str(table.get("class_tokens", "")))
