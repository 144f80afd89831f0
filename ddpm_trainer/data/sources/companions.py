"""Pictures that lie beside the images and are not to be trained on.

*Companions* each belong to one image, as masks and thumbnails do. *By-products* are what other trainers keep in a
project folder: regularisation images and old samples.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection

from ddpm_trainer.data.entries import Findings
from ddpm_trainer.data.sources.names import stem_of, words_of

COMPANIONS_NOTE = "picture(s) are passed over as masks, thumbnails or previews"
REPEAT_COUNT = re.compile(r"([1-9]\d{0,2})_\D")  # kohya's 10_zork cat

# Words that mark a companion. The sure ones are worth a note even where no original is found.
_SURE_MARKS = "mask|masklabel|segmentation|trimap|thumbnail|thumb|preview|groundtruth|gt"
_MASK_MARKS = "mask|masklabel|segmentation|trimap|groundtruth|gt|seg|label|annotation|alpha|matte"
_MARKS_OF_RELEASE_2 = f"{_SURE_MARKS}|{_MASK_MARKS}|depth|conditioning"
_MARKS = f"{_MARKS_OF_RELEASE_2}|condition|condlabel|cond|controlnet|canny|openpose|hint"
_MASK_MARK = re.compile(f"({_MASK_MARKS})s?")
_SURE_MARK = re.compile(f"({_SURE_MARKS})s?|labels|annotations|[a-z]*annot")  # CamVid's train_labels and trainannot
_ANY_MARK = re.compile(rf"{_MARKS}|annot|\dx\d")  # a quick test, which spares most names the parsing

# Words by which an original's path may differ from its companion's: images/1.jpg and SegmentationClass/1.png.
_FILLER = re.compile(r"(image|img|photo|picture|original|input|map)s?|orig|raw|rgb|jpe?g|png|full|class|object")
_SIZE_SUFFIX = re.compile(r"[-_]\d{2,4}x\d{2,4}$")  # as in a web site's photo-150x150.jpg
_PREVIEW = re.compile(r"(preview|thumbnail|thumb|contact[-_ ]?sheet)\.\w+", re.IGNORECASE)

_BY_PRODUCT = re.compile(
    r"reg(ulari[sz]ation)?( (images|imgs?|data))?|(class|prior) (images|imgs?|data)"
    r"|samples?( images)?|checkpoints?|logs?"
)
_SUBJECT = re.compile(r"(train(ing)?|instance|dataset|data|images?|imgs?|photos?|concepts?)( (images|imgs?|data))?")
_LAST_WORD = re.compile(r"(.+)([-_. ][^\W\d_]+)")


def find_companions(images: Collection[str], *, as_release_2: bool = False) -> set[str]:
    """Return the pictures whose path is another picture's with a mark added, as 1_mask.png or thumbs/1.jpg is.

    A mark alone is not enough, since mask/ may be a class beside no_mask/.
    """
    previews = {name for name in images if _PREVIEW.fullmatch(name)} if len(images) > 1 else set()
    mark = re.compile(f"({_MARKS_OF_RELEASE_2 if as_release_2 else _MARKS})s?")
    counts = {name: _mark_count(name, mark) for name in images}
    fewest = min(counts.values(), default=0)  # a mark in every path, as in face-masks/, says nothing
    marked = {name for name, count in counts.items() if count > fewest}
    if not marked:
        return previews
    originals = {_essence(_words(name), mark) for name in images if name not in marked}
    return previews | {name for name in marked if not originals.isdisjoint(_possible_originals(name, mark))}


def tell_of_companions(companions: Collection[str], kept: Collection[str], findings: Findings) -> None:
    """Say which pictures are passed over, and which train although they are named like companions."""
    for name in sorted(companions):
        findings.tally(COMPANIONS_NOTE, name, "--use-images all trains on them.")
    suspects = [name for name in kept if _ANY_MARK.search(name.lower()) and _has_a_sure_mark(name)]
    if len(suspects) < len(kept):
        for name in suspects:
            findings.tally(
                "picture(s) named like masks or thumbnails are trained on, since no original was found",
                name,
                "To leave them out, give --data the images' own folder or a pattern.",
            )
    _tell_of_unknown_marks(kept, findings)


def _tell_of_unknown_marks(images: Collection[str], findings: Findings) -> None:
    """Say so if most images come with a second picture, whose name has one more word that we do not know."""
    stems = set(map(stem_of, images))
    by_word = defaultdict(list)
    for name in images:
        if (parts := _LAST_WORD.fullmatch(stem_of(name))) and parts[1] in stems:
            by_word[parts[2]].append(name)
    originals = len(images) - sum(map(len, by_word.values()))
    for word, names in by_word.items():
        for name in names if 2 * len(names) > originals else ():
            what = f"picture(s) are named after another, with {word.strip()} added, and are trained on too"
            findings.tally(what, name, "To leave them out, give --data a pattern.")


def is_named_like_a_mask(name: str) -> bool:
    return any(map(_MASK_MARK.fullmatch, words_of(stem_of(name))))


def find_by_products(images: Collection[str], findings: Findings) -> set[str]:
    """Return the pictures in folders such as reg/ and model/sample/, if all others are in ones such as img/.

    Beside folders of any other name, those may as well be classes, and so only get a note.
    """

    def has_folder_like(pattern: re.Pattern[str], folder: str) -> bool:
        return any(pattern.fullmatch(" ".join(words_of(segment))) for segment in folder.split("/"))

    folders = set(map(posixpath.dirname, images))
    suspects = {folder for folder in folders if has_folder_like(_BY_PRODUCT, folder)}
    if suspects in (set(), folders):
        return set()
    depth = len(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071
    theirs, others = ({f"{folder}/".split("/")[depth] for folder in each} for each in (suspects, folders - suspects))
    is_a_project = theirs.isdisjoint(others) and all(
        has_folder_like(_SUBJECT, top) or REPEAT_COUNT.match(top) for top in others
    )
    found = [name for name in images if posixpath.dirname(name) in suspects]
    fate, advice = ("are passed over", "--use-images all trains on them.")
    if not is_a_project:
        fate, advice = "are trained on", "To leave them out, give --data the images' own folder or a pattern."
    for name in found:
        findings.tally(f"picture(s) in folders for regularisation images or old samples {fate}", name, advice)
    return set(found) if is_a_project else set()


def _words(name: str) -> list[str]:
    return words_of(_SIZE_SUFFIX.sub(" thumbnail", stem_of(name)))


def _mark_count(name: str, mark: re.Pattern[str]) -> int:
    if not _ANY_MARK.search(name.lower()):
        return 0
    return sum(bool(mark.fullmatch(word)) for word in _words(name))


def _has_a_sure_mark(name: str) -> bool:
    return any(map(_SURE_MARK.fullmatch, words_of(stem_of(name))))


def _essence(words: list[str], mark: re.Pattern[str]) -> str:
    """Return what a picture's path and its companions' have in common."""
    return " ".join(word for word in words if not mark.fullmatch(word) and not _FILLER.fullmatch(word))


def _possible_originals(name: str, mark: re.Pattern[str]) -> list[str]:
    """Return the essence of the path, and for a numbered mask such as 7_mask_2.png also that without its number."""
    words = _words(name)
    own = _words(posixpath.basename(name))
    is_numbered = len(own) > 2 and own[-1].isdecimal() and mark.fullmatch(own[-2])
    return [_essence(words, mark), *([_essence(words[:-1], mark)] if is_numbered else [])]
