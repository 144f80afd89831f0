"""Several runs side by side, as a table and as a page. Figures that cannot be compared are marked."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.section import fields_of, flag
from ddpm_trainer.core.console import duration
from ddpm_trainer.core.outputs import write_output
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.report.charts import FRAME, Chart, chart, colour_of
from ddpm_trainer.report.curves import points_of, read_curves
from ddpm_trainer.report.page import TEMPLATES, data_url
from ddpm_trainer.report.tables import Rows, cell, in_columns, printable
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.standing import last_share
from ddpm_trainer.storage.summary import Summary

SCORES = ("psnr", "ssim", "distance", "frechet", "kid", "precision", "recall", "copies")

_LONGEST_CELL = 40
_HASH_DIGITS_SHOWN = 8
_OF_THE_DATA = ("image_size", "channels", "fit", "class_conditional", "condition", "vae")
_OF_THE_LOSS = (*_OF_THE_DATA, *ObjectiveOptions.model_fields, "condition_dropout", "mixture_first", "mixture_until")


class Entry(NamedTuple):
    """One run on the page."""

    summary: Summary
    samples: Image.Image | None


Basis = dict[str, Any]
"""What a figure depends on besides the model's quality, by a name for the reader. Figures compare if it is equal."""


def _basis_of_scores(summary: Summary) -> Basis:
    scores = summary.scores
    # Scores without these hashes go by the names.
    real_images = scores.get("reference_id") or [scores.get("reference"), summary.settings.get("fingerprint")]
    return {
        "the features": scores.get("features_id", scores.get("features")),
        "the number of samples": scores.get("samples"),
        "the real images": [real_images, scores.get("reference_images")],
    }


def _basis_of_loss(summary: Summary) -> Basis:
    settings = {flag(key): _setting(summary, key) for key in _OF_THE_LOSS}
    return {"the training images": summary.settings.get("fingerprint"), **settings}


def _basis_of_held_out_loss(summary: Summary) -> Basis:
    settings = {flag(key): _setting(summary, key) for key in (*_OF_THE_LOSS, "seed")}  # which decides its noise
    return {"the held-out images": summary.saved and summary.saved.run.get("held_out"), **settings}


def _basis_of_milestone_scores(summary: Summary) -> Basis:
    settings = {flag(key): _setting(summary, key) for key in (*_OF_THE_DATA, "features", "score_samples")}
    return {"the real images": summary.settings.get("fingerprint"), **settings}


_BASES: dict[str, Callable[[Summary], Basis]] = {
    "loss": _basis_of_loss,
    "held-out loss": _basis_of_held_out_loss,
    "Frechet distance": _basis_of_milestone_scores,
    **dict.fromkeys((key for key in SCORES if key != "copies"), _basis_of_scores),
    "gain from the samples": _basis_of_scores,
}
"""By the names of the rows. A share of copies means the same in any run."""


class Comparison:
    """The settings in which some runs differ, and how each did."""

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.names = [str(summary.path) for summary in summaries]
        keys = dict.fromkeys(key for summary in summaries for key in summary.settings)
        with_settings = [summary for summary in summaries if summary.settings]
        self.settings: Rows = [
            [key.rstrip("_"), *(_short(key, summary.settings.get(key)) for summary in summaries)]
            for key in keys
            if _differ([_setting(summary, key) for summary in with_settings])
        ]
        self.outcomes: Rows = []
        self.unlike: dict[str, str] = {}
        """For each row whose figures cannot all be compared, what they differ in."""
        of_runs = list(map(_outcomes, summaries))
        for name in of_runs[0]:
            values = [of_run[name] for of_run in of_runs]
            if values.count(None) < len(values):
                marks = self._marks(name, summaries, values)
                self.outcomes.append(
                    [name, *(_short(name, each) + mark for each, mark in zip(values, marks, strict=True))]
                )

    def _marks(self, name: str, summaries: Sequence[Summary], values: Sequence[object]) -> list[str]:
        """Return what follows each figure of a row: nothing if all compare, and otherwise the number of its group."""
        has_basis = [name in _BASES and value is not None for value in values]
        bases = [_BASES[name](summary) if has else None for summary, has in zip(summaries, has_basis, strict=True)]
        groups = list({json.dumps(basis): basis for basis in bases if basis}.values())
        if len(groups) < 2:
            return [""] * len(values)
        self.unlike[name] = ", ".join(key for key in groups[0] if _differ([group[key] for group in groups]))
        return [f" [{groups.index(basis) + 1}]" if basis else "" for basis in bases]

    @property
    def warnings(self) -> list[str]:
        """A sentence for each cause of figures that cannot be compared."""
        return [
            f"Not comparable: {', '.join(name for name, its in self.unlike.items() if its == cause)}. The runs differ "
            f"in {cause}. Compare only figures with the same number in brackets."
            for cause in dict.fromkeys(self.unlike.values())
        ]


def comparison_as_text(summaries: Sequence[Summary]) -> str:
    """Return a table with a column for each run: the settings that differ, and then how each did."""
    comparison = Comparison(summaries)
    table = in_columns([["", *comparison.names], *comparison.settings, [], *comparison.outcomes])
    return "\n\n".join([table, *map(printable, comparison.warnings)])


def write_comparison(entries: Sequence[Entry], path: Path, *, overwrite: bool) -> None:
    """Write the page, which is one file that needs no network. Of pictures, it holds only the entries' samples."""
    summaries = [entry.summary for entry in entries]
    comparison = Comparison(summaries)
    page = TEMPLATES.get_template("comparison.html").render(
        comparison=comparison,
        colours=list(map(colour_of, range(len(entries)))),
        pictures=[entry.samples and data_url(entry.samples) for entry in entries],
        charts=list(filter(None, _charts(summaries, comparison))),
        frame=FRAME,
    )
    write_output(path, lambda file: file.write(encode_text(page)), overwrite=overwrite)


def _charts(summaries: Sequence[Summary], comparison: Comparison) -> Iterator[Chart | None]:
    curves = {str(summary.path): read_curves(RunFolder(summary.path).log) for summary in summaries}
    keys = {"loss": "loss", "held-out loss": "val/loss", "Frechet distance": "val/frechet"}
    keys |= {"share of copies": "val/copies", "learning rate": "lr"}
    for title, key in keys.items():
        is_held_out = key.startswith("val/")
        series = {name: points_of(its.validation if is_held_out else its.training, key) for name, its in curves.items()}
        caveat = " (not comparable)" if title in comparison.unlike else ""
        yield chart(f"{title}{caveat}", series, logarithmic=key != "lr")


def _outcomes(summary: Summary) -> dict[str, object]:
    best, scores = summary.best, summary.scores
    return {
        "state": summary.state,
        "step": summary.step,
        "time": summary.seconds and duration(summary.seconds),
        "parameters": summary.parameters,
        "loss": summary.loss,
        "held-out loss": summary.held_out.get("val/loss"),
        "Frechet distance": summary.held_out.get("val/frechet"),
        "best": best and (best.checkpoint.name if best.checkpoint else "removed"),
        "copies in training": last_share(summary.copies),
        **{key: scores.get(key) for key in SCORES},
        "gain from the samples": scores.get("usefulness", {}).get("gain"),
        "scored step": scores.get("step"),
        "samples": scores.get("samples"),
        "real images": scores.get("reference_images"),
        "features": scores.get("features"),
        "protocol": scores.get("protocol") and scores["protocol"] + ", with departures" * bool(scores["departures"]),
    }


def _setting(summary: Summary, key: str) -> object:
    """Return a run's setting. One that it does not store has its default there."""
    field = fields_of(TRAIN_SECTIONS).get(key)
    return summary.settings.get(key, field and field.default)


def _differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def _short(name: str, value: Any) -> str:
    text = cell(value and value[:_HASH_DIGITS_SHOWN] if name.endswith("fingerprint") else value)
    return text if len(text) <= _LONGEST_CELL else f"...{text[3 - _LONGEST_CELL :]}"
