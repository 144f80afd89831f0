"""Matching pictures with their partners, such as inputs or masks, by name and never by order.

Partners have one path, or paths that differ by words for their roles, as 1_GT and 1_NOISY do. A `Rule` says how. Rules
are guessed from a few pictures and the partners whose names are most like theirs, and are then tried on all the names.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple

from ddpm_trainer.data.sources.companions import is_named_like_a_mask
from ddpm_trainer.data.sources.names import match_key, stem_of
from ddpm_trainer.data.sources.splits import has_both_sides
from ddpm_trainer.errors import TrainerError

_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_FIRST_TO_LAST_WORD = re.compile(r"[^-_. /](.*[^-_. /])?", re.DOTALL)
_SEPARATORS = re.compile(r"[-_. /]+")
_PROBES = 16
_LOOKALIKES = 8  # of each probe
_RULES_TRIED = 8

_Pairs = set[tuple[int, int]]


class Rule(NamedTuple):
    """A pattern for the path of a picture and one for its partner's, without suffixes. Their stars stand for the same.

    Paths are matched with a slash in front, so that */ also fits a file that is in no folder.
    """

    picture: str = "*"
    partner: str = "*"

    def __str__(self) -> str:
        return " with ".join(pattern.removeprefix("*/").removeprefix("/") for pattern in self)


SAME_PATH = Rule()


class Matching(NamedTuple):
    """Which partners fit each picture."""

    rule: Rule
    partners: list[list[int]]
    """For each picture, the places of the partners that fit. Several pictures that fit the same share one list."""


def match(pictures: Sequence[str], partners: Sequence[str], rule: Rule | None = None) -> Matching:
    """Match two lists of paths, by the given rule or else by the one that pairs most. Refuse if it has a rival."""
    ours, theirs = ([f"/{match_key(stem_of(name))}" for name in names] for names in (pictures, partners))
    by_key, partners_by_key = cache(partial(_by_key, ours)), cache(partial(_by_key, theirs))

    def pairs_by(rule: Rule) -> _Pairs:
        offered = partners_by_key(rule.partner)
        return {(rows[0], offered[key][0]) for key, rows in by_key(rule.picture).items() if key in offered}

    half = min(len(set(ours)), len(set(theirs))) / 2
    if rule is None and half and len(pairs_by(SAME_PATH)) <= half:
        # Splits are numbered alike, so train_1 and val_1 are different pictures.
        found = {each: pairs_by(each) for each in (SAME_PATH, *_guesses(ours, theirs)) if not has_both_sides(each)}
        found = _within_classes(found, ours, theirs)
        found = {each: pairs for each, pairs in found.items() if len(pairs) > 1 or _only_adds(each)}
        best = max(found, key=lambda each: (len(found[each]), -each.picture.count("*"), -len(str(each))))
        if len(found[best]) > half:
            _refuse_rivals(best, found, pictures, partners)
            rule = best
    rule = rule or SAME_PATH

    fits: list[list[int]] = [[] for _ in ours]
    for key, rows in by_key(rule.picture).items():
        for row in rows:
            fits[row] = partners_by_key(rule.partner).get(key, [])
    return Matching(rule, fits)


def _by_key(paths: Sequence[str], pattern: str) -> Mapping[str, list[int]]:
    """Return the places of the paths that fit a pattern, by what its stars stand for.

    No star begins or ends inside a number, or picture 1 could be paired with partner 11. Between two stars, a separator
    may fit in several places, so the key does not tell where it did.
    """
    outside_a_number = r"(?:(?<!\d)|(?!\d))"
    expression = re.compile(f"{outside_a_number}(.*){outside_a_number}".join(map(re.escape, pattern.split("*"))))
    places = defaultdict(list)
    for place, path in enumerate(paths):
        if found := expression.fullmatch(path):
            places[found[1] if expression.groups == 1 else _SEPARATORS.sub("/", "/".join(found.groups()))].append(place)
    return places


def _within_classes(found: Mapping[Rule, _Pairs], ours: Sequence[str], theirs: Sequence[str]) -> dict[Rule, _Pairs]:
    """Return the rules that never exchange a class's folder for another, as pairing cat/1 with dog/1_mask would.

    A folder is a class, and no word for a role, if both pictures and partners lie in it.
    """
    our_folders, their_folders = ([set(path.split("/")[:-1]) for path in paths] for paths in (ours, theirs))
    classes = set().union(*our_folders) & set().union(*their_folders)

    def crosses(picture: int, partner: int) -> bool:
        here, there = our_folders[picture], their_folders[partner]
        exchanged = here ^ there if here - there and there - here else set()
        return bool(exchanged & classes) and not any(map(is_named_like_a_mask, exchanged))  # masks/ may hold a stray

    return {rule: pairs for rule, pairs in found.items() if not any(starmap(crosses, pairs))}


def _only_adds(rule: Rule) -> bool:
    """Return whether one side has no word of its own. That a word is replaced takes two pairs to show."""
    return any(not pattern.strip("*/") for pattern in rule)


def _guesses(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[Rule]:
    """Yield the rules that most of some probes suggest, and the one of the affixes that all names of a side have."""
    having: dict[str, set[int]] = defaultdict(set)
    for place, path in enumerate(theirs):
        for word in filter(str.isalnum, _TOKEN.findall(path)):
            having[word].add(place)

    # The rarest word tells most. It must be rare among the pictures too, or one stray partner would fit them all.
    uses = Counter(token for path in ours for token in set(_TOKEN.findall(path)))
    uses.update({word: len(places) for word, places in having.items()})
    votes: Counter[Rule] = Counter()
    for path in ours[:: -(-len(ours) // _PROBES)]:
        lookalikes: set[int] = set()
        for places in filter(None, map(having.get, sorted(_TOKEN.findall(path), key=uses.__getitem__))):
            lookalikes = (lookalikes & places if lookalikes else places) or lookalikes
        nearest = sorted(lookalikes, key=lambda place: (len(theirs[place]), place))[:_LOOKALIKES]
        votes.update(_rule_between(path, theirs[place]) for place in nearest)
    yield from (rule for rule, _ in votes.most_common(_RULES_TRIED))
    yield Rule(_affixes_of(ours), _affixes_of(theirs))


def _rule_between(ours: str, theirs: str) -> Rule:
    """Return the rule that has a star for each stretch that the two paths share.

    The separators next to a role's word stay in the patterns, where they mark its place.
    """
    sides = [_TOKEN.findall(path) for path in (ours, theirs)]
    patterns = ["", ""]
    for kind, *ends in SequenceMatcher(None, sides[0], sides[1], autojunk=False).get_opcodes():
        for side, tokens in enumerate(sides):
            text = "".join(tokens[ends[2 * side] : ends[2 * side + 1]])
            patterns[side] += _FIRST_TO_LAST_WORD.sub("*", text) if kind == "equal" else text
    return Rule(*(f"*{pattern}" for pattern in patterns))  # in any folder


def _affixes_of(paths: Sequence[str]) -> str:
    """Return the pattern of what all the files' names begin and end with. It finds words without a separator."""
    names = [path.rpartition("/")[2] for path in paths]
    prefix = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1].lstrip("0123456789")  # noqa: RUF071
    return f"*/{prefix}*{suffix}"


def _refuse_rivals(best: Rule, found: Mapping[Rule, _Pairs], pictures: Sequence[str], partners: Sequence[str]) -> None:
    """Raise if another rule pairs about as many, and takes in files that the best one leaves out."""
    paired, taken = map(set, zip(*found[best], strict=True))
    for rule, pairs in found.items():
        others = sorted(pair for pair in pairs if (pair[0] in paired) != (pair[1] in taken))
        if 2 * len(others) >= len(found[best]):
            picture, partner = others[0]
            first = next(pair for pair in found[best] if pair[0] == picture or pair[1] == partner)
            raise TrainerError(
                f"There are two ways to pair the files: {best}, as {pictures[first[0]]} with {partners[first[1]]}, and "
                f"{rule}, as {pictures[picture]} with {partners[partner]}. Choose one with a quoted pattern, such as "
                "'FOLDER/**/*_WORD.png'."
            )


def one_each(
    matching: Matching, pictures: Sequence[str], partners: Sequence[str], role: str
) -> tuple[list[int | None], list[str]]:
    """Return each picture's one partner or None, and a phrase for each file that is in no pair."""
    claimants = defaultdict(list)
    for picture, fits in zip(pictures, matching.partners, strict=True):
        for place in fits:
            claimants[place].append(picture)

    chosen: list[int | None] = []
    faults = []
    for picture, fits in zip(pictures, matching.partners, strict=True):
        chosen.append(fits[0] if len(fits) == 1 == len(claimants[fits[0]]) else None)
        if not fits:
            faults.append(f"{picture} has no {role}")
        elif len(fits) > 1:
            rivals = " and ".join(partners[place] for place in fits)
            faults.append(f"{picture} is ambiguous: the {role}s {rivals} both fit it")
        elif chosen[-1] is None and picture == claimants[fits[0]][0]:
            faults.append(
                f"the {role} {partners[fits[0]]} is ambiguous: {' and '.join(claimants[fits[0]])} both fit it"
            )
    return chosen, faults + [
        f"the {role} {name} has no image" for at, name in enumerate(partners) if at not in claimants
    ]
