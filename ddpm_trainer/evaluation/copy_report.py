"""What `evaluate` writes of its search for copies: figures, a table of every match, and a sheet of the most suspect."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.images import from_pixels, to_grid
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.evaluation.copies import Matches, Originals
from ddpm_trainer.evaluation.pictures import Pictures
from ddpm_trainer.report.history import enlarged, with_captions

_SEARCHED_AT_ONCE = 256
_PAIRS_SHOWN = 24
_SHEET_COLUMNS = 8
_LEAST_CAPTION_WIDTH = 64  # pixels
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


class CopyReport:
    """The matches of some named samples, beside those of as many held-out images, which show what is usual."""

    def __init__(
        self, originals: Originals, samples: Pictures, names: Sequence[str], held_out: Examples | None
    ) -> None:
        self._originals = originals
        self._samples = samples
        self._matches = _search_in_parts(originals, samples)
        self._kinds = {"sample": (names, self._matches)}
        if held_out:
            rows, its_names = held_out.rows[: len(samples)], held_out.store.names()
            self._kinds["held out"] = ([its_names[row] for row in rows], originals.search(held_out.store.pixels, rows))

    @property
    def figures(self) -> dict[str, float | None]:
        """The entries of scores.json."""
        figures = self._figures_of(self._matches)
        if "held out" in self._kinds:
            figures |= {f"held_out_{key}": value for key, value in self._figures_of(self._kinds["held out"][1]).items()}
        return figures

    def share_among(self, chosen: np.ndarray) -> float | None:
        """Return the share of copies among the samples where `chosen` is true."""
        return float(self._matches.are_copies[chosen].mean()) if self._originals.can_tell else None

    def _figures_of(self, matches: Matches) -> dict[str, float | None]:
        share = float(matches.are_copies.mean()) if self._originals.can_tell else None
        return {"copies": share, "nearest": float(np.median(matches.distances))}

    def save_table(self, file: BinaryIO) -> None:
        text = io.StringIO()
        csv.writer(text).writerows([("kind", "name", "nearest", "distance", "gap", "is_copy"), *self._rows()])
        file.write(encode_text(text.getvalue()))

    def _rows(self) -> Iterator[tuple[str, ...]]:
        real_names = self._originals.examples.store.names()
        for kind, (names, matches) in self._kinds.items():
            for name, row, distance, gap, is_copy in zip(names, *matches, matches.are_copies, strict=True):
                verdict = str(is_copy).lower() if self._originals.can_tell else ""
                yield kind, _as_text(name), _as_text(real_names[row]), f"{distance:.4f}", f"{gap:.2f}", verdict

    def save_sheet(self, file: BinaryIO) -> None:
        """Write the most suspect samples, each with its nearest real image on its right, under headings that say so."""
        suspects = np.argsort(-self._matches.gaps, kind="stable")[:_PAIRS_SHOWN]
        real = self._originals.examples.store.pixels[self._matches.rows[suspects]]
        pairs = np.stack([self._samples[suspects], real], axis=1)
        tiles = from_pixels(np.concatenate(pairs))
        captions = ["sample", "real"] * min(len(pairs), _SHEET_COLUMNS // 2)
        sheet = enlarged(to_grid(tiles, columns=len(captions)), _LEAST_CAPTION_WIDTH * len(captions))
        with_captions(sheet, captions).save(file, "PNG")


def _search_in_parts(originals: Originals, samples: Pictures) -> Matches:
    matches = Matches(*(np.empty(len(samples), kind) for kind in (np.int64, np.float32, np.float32)))
    with ProgressBar("looking for copies", len(samples), "image") as bar:
        for first in range(0, len(samples), _SEARCHED_AT_ONCE):
            places = slice(first, first + _SEARCHED_AT_ONCE)
            for whole, part in zip(matches, originals.search(samples.pixels, samples.rows[places]), strict=True):
                whole[places] = part
            bar.advance(len(samples.rows[places]))
    return matches


def _as_text(name: str) -> str:
    """Return a file's name so that no spreadsheet takes it for a formula, and so that it still leads to the file."""
    return f"./{name}" if name.startswith(_FORMULA_SIGNS) else name
