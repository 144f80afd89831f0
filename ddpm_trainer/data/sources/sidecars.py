"""The label and the caption in the files beside an image, such as 1.txt beside 1.png."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

from ddpm_trainer.config.data import SourceOptions
from ddpm_trainer.core.text import UNICODE, encoding_of, is_utf8
from ddpm_trainer.data.entries import Findings, Unusable, suffix_of
from ddpm_trainer.data.sources.metadata import Annotation, Columns, annotation_of
from ddpm_trainer.data.sources.names import stem_of, tidy
from ddpm_trainer.data.sources.texts import text_of

LARGEST_SIDECAR = 2**20  # bytes
SIDECAR_SUFFIXES = (".txt", ".caption", ".cls", ".json")

_MOST_FILES_TO_GUESS_FROM = 200

Read = Callable[[str, int], bytes]
"""Returns a file's bytes, from its name and a limit on their number, or raises `Unusable`."""


class Sidecars:
    """The sidecars among a tree's files."""

    def __init__(self, names: Iterable[str], read: Read, spec: SourceOptions, findings: Findings) -> None:
        self._read = read
        self._spec = spec
        self._findings = findings
        self._columns = Columns(label=spec.label_column, caption=spec.caption_column, group=spec.group_by)
        self._names = {_with_lower_case_suffix(name): name for name in names if suffix_of(name) in SIDECAR_SUFFIXES}

    def of_any(self, images: Iterable[str]) -> set[str]:
        """Return the names of the sidecars that these images have."""
        if not self._names:
            return set()
        wanted = (stem + suffix for name in images for stem in _stems(name) for suffix in SIDECAR_SUFFIXES)
        return {self._names[name] for name in wanted if name in self._names}

    def annotation(self, image: str) -> Annotation:
        """Return an image's label and caption. Plain text overrules JSON."""
        if not self._names:
            return Annotation()
        stems = _stems(image)
        texts = {suffix: self._text(stems, suffix) for suffix in SIDECAR_SUFFIXES}

        from_json = Annotation()
        with suppress(ValueError, RecursionError):  # other programs keep their own JSON beside images
            record = json.loads(texts[".json"]) if texts[".json"] else None
            if isinstance(record, dict):
                from_json = annotation_of(record, self._columns)
        label = tidy(texts[".cls"]) or from_json.label
        caption = self._caption(image, texts[".txt"] or texts[".caption"]) or from_json.caption
        if texts[".json"] and not label and not caption and not from_json.group:
            advice = "--label-column or --caption-column names a key."
            self._findings.tally("image(s) have a .json file that gives no label or caption", image, advice)
        return Annotation(label, caption, group=from_json.group)

    def _caption(self, image: str, text: str) -> str:
        """Return a caption file's text as one line. Its lines may be one wrapped caption, or several captions."""
        lines = [line for line in map(tidy, text.split("\n")) if line]
        if len(lines) > 1 and self._spec.caption_lines == "join":
            advice = "--caption-lines first takes the first alone."
            self._findings.tally("image(s) have a caption of several lines, which are joined", image, advice)
            return " ".join(lines)
        return lines[0] if lines else ""

    def _text(self, stems: Iterable[str], suffix: str) -> str:
        """Return the text of the first of the stems that has a file with this suffix, or ""."""
        name = next(filter(None, (self._names.get(stem + suffix) for stem in stems)), None)
        if name is None:
            return ""
        try:
            content = self._read(name, LARGEST_SIDECAR)
        except Unusable as error:
            self._findings.skipped.append((name, str(error)))
            return ""
        return text_of(name, content, self._spec, self._findings, None if is_utf8(content) else self._code_page)

    @cached_property
    def _code_page(self) -> str:
        """The one guess for all the sidecars that are not UTF-8, since a single caption is too short to tell."""
        contents = (content for content in self._contents() if encoding_of(content) not in UNICODE)
        return encoding_of(b"\n".join(islice(contents, _MOST_FILES_TO_GUESS_FROM)))

    def _contents(self) -> Iterator[bytes]:
        for name in sorted(self._names.values()):
            with suppress(Unusable):
                yield self._read(name, LARGEST_SIDECAR)


def _stems(image: str) -> tuple[str, str, str]:
    """Return what a sidecar's name may begin with: a.rgb.png, a.rgb, or as in WebDataset a."""
    folder, slash, base = image.rpartition("/")
    return image, stem_of(image), folder + slash + base.partition(".")[0]


def _with_lower_case_suffix(name: str) -> str:
    suffix = suffix_of(name)
    return name[: -len(suffix)] + suffix
