"""What paths say: which folders and files are splits, which are classes, and what becomes of each split."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.data.entries import Findings
from ddpm_trainer.data.sources.names import tidy, words_of
from ddpm_trainer.errors import some_of

_PLAIN_HELD_OUT = ("test", "val", "valid", "validation", "t10k")

_SPLIT_WORD = re.compile(
    r"(trainval|training|train|testing|test|validation|valid|val|evaluation|eval|dev|holdout|heldout|t10k)"
    r"(set|data|images?|imgs?)?"
)
_LOOSE = "."  # the split of the images that lie beside the splits' folders


class Side(Enum):
    """What becomes of a split."""

    TRAINING = "Trained on"
    HELD_OUT = "Held out"
    LEFT_OUT = "Left out"


class Role(NamedTuple):
    """What a path says about the images under it."""

    label: str | None = None
    split: str = ""
    """The split's name, or "" for what is in none."""


def split_word(name: str) -> str:
    """Return the word in a name that marks a split, or "". It is "train" in seg_train, train2017 and trainA."""
    matches = filter(None, map(_SPLIT_WORD.fullmatch, words_of(name)))
    return next((match[1] for match in matches), "")


def is_training(split: str) -> bool:
    return split_word(split).startswith("train")


def has_both_sides(names: Iterable[str]) -> bool:
    """Return whether some of the names are like train, and some like test."""
    return len({is_training(name) for name in names if split_word(name)}) == 2


def are_splits(names: Collection[str], spec: SourceOptions) -> bool:
    """Return whether the values of a column can be taken for splits: one of them must be there to train on."""
    return spec.splits and any(name and side_of(name, spec) is Side.TRAINING for name in names)


def side_of(split: str, spec: SourceOptions) -> Side:
    """Return what becomes of a split: what the user chose, or else what its name says."""
    if not split or not spec.splits or _is_among(split, spec.train_split):
        return Side.TRAINING
    if _is_among(split, spec.val_split):
        return Side.HELD_OUT
    if is_training(split):
        return Side.LEFT_OUT if spec.train_split else Side.TRAINING
    return Side.HELD_OUT if split_word(split) and not spec.val_split else Side.LEFT_OUT


def _is_among(split: str, chosen: Iterable[str] | None) -> bool:
    return any(name.lower() in (split.lower(), split_word(split)) for name in chosen or ())


def tell_of_splits(spec: SourceOptions, findings: Findings) -> None:
    """Say what became of the splits, unless they are plainly train and test, and name any choice that is not there."""
    splits = sorted(filter(None, findings.splits)) if spec.splits else []
    for flag, chosen in (("--train-split", spec.train_split), ("--val-split", spec.val_split)):
        for name in chosen or ():
            if not any(_is_among(split, [name]) for split in splits):
                findings.skipped.append((f"{flag} {name}", f"is not among the splits: {some_of(splits) or 'none'}"))

    by_side = {side: [split for split in splits if side_of(split, spec) is side] for side in Side}
    findings.detect(
        splits=bool(splits), train_split=by_side[Side.TRAINING] or None, val_split=by_side[Side.HELD_OUT] or None
    )
    if by_side[Side.LEFT_OUT] or not set(splits) <= {"train", *_PLAIN_HELD_OUT}:
        sentences = " ".join(f"{side.value}: {some_of(names)}." for side, names in by_side.items() if names)
        findings.notes.append(f"Splits were found. {sentences} --train-split, --val-split or --no-splits overrules.")


def tell_of_lone_splits(names: Collection[str], spec: SourceOptions, findings: Findings) -> None:
    """Say so if one of several classes or files is named like a test split, and yet trains."""
    if spec.splits and not spec.train_split and len(names) > 1:
        for name in sorted(names):
            if split_word(name) and not is_training(name):
                findings.tally(
                    "folder(s) or file(s) named like a held-out split are trained on, with no train split beside them",
                    name,
                    "--val-split NAME holds one out.",
                )


def folder_roles(folders: Iterable[str], spec: SourceOptions, *, declared: bool = False) -> dict[str, Role]:
    """Return the class and the split of each folder. Splits may be at any depth, above or below the classes.

    With `declared`, whatever lies beside a training split is known to be a split too.
    """
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in paths.values():
        for depth, segment in enumerate([*path, _LOOSE]):
            children[tuple(path[:depth])].add(segment)
    splits_under = {parent: _splits_among(names, spec, declared=declared) for parent, names in children.items()}

    splits = {}
    for folder, path in paths.items():
        splits[folder], paths[folder] = _take_split(path, splits_under)
    labels = _classes(paths, splits, spec)
    if known := set(spec.class_folders or ()):
        for folder, label in labels.items():
            labels[folder] = next((name for name in (label, *map(tidy, paths[folder])) if name in known), label)
    return {folder: Role(labels[folder], splits[folder]) for folder in paths}


def _splits_among(siblings: set[str], spec: SourceOptions, *, declared: bool) -> set[str]:
    """Return those of some sibling folders that are splits.

    "bullet train" and "test tube" among many classes are not: the names must be alike, or be most of the folders.
    """
    if not spec.splits:
        return set()
    named = set(filter(split_word, siblings))
    training = set(filter(is_training, named))
    held_out = {name for name in siblings if _is_among(name, spec.val_split)}

    are_alike = bool(set(map(_rest_of, training)) & set(map(_rest_of, named - training)))
    are_most = has_both_sides(named) and 2 * len(named) > len(siblings - {_LOOSE})
    one_is_chosen = any(_is_among(name, spec.train_split) for name in siblings)
    if are_alike or are_most or one_is_chosen or (training and (declared or held_out)):
        return siblings
    return held_out


def _rest_of(split: str) -> str:
    """Return a split's name without its split word: "A" of trainA."""
    return re.sub(split_word(split), "", split, count=1, flags=re.IGNORECASE).strip("-_. ")


def _take_split(path: list[str], splits_under: Mapping[tuple[str, ...], set[str]]) -> tuple[str, list[str]]:
    """Return the first split on a path, and the path without it. Unpacking often doubles it: seg_train/seg_train."""
    for depth, segment in enumerate([*path, _LOOSE]):
        if segment in splits_under[tuple(path[:depth])]:
            below = path[depth + 1 :]
            is_doubled = below[:1] == [segment] and len(below) > 1
            return segment, path[:depth] + below[is_doubled:]
    return "", path


def _classes(paths: Mapping[str, list[str]], splits: Mapping[str, str], spec: SourceOptions) -> dict[str, str | None]:
    """Return each folder's class: the first segment in which the training folders differ."""
    training = {folder: path for folder, path in paths.items() if side_of(splits[folder], spec) is Side.TRAINING}
    labels = {folder: tidy(path[0]) if path else None for folder, path in _past_common_folders(training).items()}
    classes = set(labels.values()) - {None}

    domains = {_rest_of(splits[folder]) for folder in training if is_training(splits[folder])}
    if len(classes) < 2 and len(domains) > 1 and all(domain.isalpha() for domain in domains):  # trainA and trainB
        return {folder: rest if (rest := _rest_of(splits[folder])) in domains else None for folder in paths}

    # A test split is often laid out otherwise, as test/images, and brings no class of its own.
    for folder in paths.keys() - training.keys():
        labels[folder] = next((name for name in map(tidy, paths[folder]) if name in classes), None)
    return labels


def _past_common_folders(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """Drop the leading segments that all the paths share, for as long as some path has more than one."""
    while any(len(path) > 1 for path in paths.values()):
        first_segments = {tuple(path[:1]) for path in paths.values()}
        if len(first_segments) > 1:
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths
