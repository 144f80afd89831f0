"""The report's page, put together from a run folder. Every piece of a user's text passes through `escape`."""

import base64
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import TypeVar

from PIL import Image

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.report.charts import Points, chart
from ddpm_trainer.report.curves import Curves, Row, overfitting_warning, read_curves
from ddpm_trainer.storage.run_folder import RunFolder

T = TypeVar("T")

_MOST_GRIDS = 16
_LONGEST_SIDE = 512  # pixels; a larger grid is shrunk
_LONGEST_PNG_SIDE = _LONGEST_SIDE // 2  # a larger grid becomes a JPEG, unless it has transparency
_JPEG_QUALITY = 88
_LONGEST_CELL = 1000  # characters
_MOST_LINES_BY_NOISE = 3
_BY_NOISE = "val/loss_by_noise/"
# What the trainer itself logs. Any other key gets a chart like that of the loss.
_BUILT_IN_KEYS = ("step", "loss", "lr", "lr_effective", "grad_norm", "ema_decay", "skipped")

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1400px; margin: 0 auto; padding: 1rem 1.5rem; overflow-wrap: anywhere }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 1.2rem }
figure { margin: 0 } figcaption span { margin-left: .5em; white-space: nowrap }
svg text { font-size: 11px; fill: currentColor; opacity: .75 } polyline { fill: none; stroke-width: 1.6 }
.rule { stroke: currentColor; opacity: .13 }
img { height: min(480px, 85vw); max-width: 100%; object-fit: contain; image-rendering: pixelated }
input { width: min(480px, 100%) }
.warning { border-left: 4px solid #e8590c; padding: .5rem .8rem; background: #e8590c22 }
th, td { text-align: left; padding: .1rem 1.5rem .1rem 0; vertical-align: top } th { white-space: nowrap }
"""
_SCRIPT = """
const slider = document.querySelector("input"), grids = document.querySelectorAll(".frame");
slider.oninput = () => grids.forEach((grid, index) => grid.hidden = index != slider.value);
"""


def write_report(folder: RunFolder, settings: Mapping[str, object], step: int) -> str | None:
    """Write the run's report.html, and return the warning that the page shows, if any."""
    curves = read_curves(folder.log)
    name = escape(folder.path.resolve().name)
    warning = overfitting_warning(curves)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{name}</title><style>{_STYLE}</style><h1>{name}</h1><p>Step {step:,}</p>",
        f'<p class="warning">{escape(warning)}</p>' if warning else "",
        _samples(folder),
        f"<h2>Curves</h2><main>{''.join(_charts(curves))}</main>",
        _scores(folder.scores),
        f"<h2>Settings</h2>{_table(settings)}</html>",
    ]
    with atomic_write(folder.report) as file:
        file.write("\n".join(page).encode(errors="replace"))
    return warning


def _charts(curves: Curves) -> Iterable[str]:
    """Yield the charts in their order on the page. One without data is empty."""
    training, validation = curves
    training_keys = [key for key in _keys(training) if not key.startswith("val/")]
    validation_keys = [key.removeprefix("val/") for key in _keys(validation) if key.startswith("val/")]
    other_keys = [key for key in dict.fromkeys(training_keys + validation_keys) if not _is_built_in(key)]
    for key in ("loss", *other_keys):
        series = {"training": _points(training, key), "held out": _points(validation, f"val/{key}")}
        yield chart(key, series, logarithmic=True)

    by_noise = {f"step {row['step']:,}": _loss_by_noise(row) for row in _spread(validation, _MOST_LINES_BY_NOISE)}
    yield chart("held-out loss, from most noise to least", by_noise, logarithmic=True)

    rate_keys = [key for key in training_keys if key.startswith("lr/")] or ["lr"]
    yield chart("learning rate", {key: _points(training, key) for key in rate_keys})
    yield chart("effective rate", {"": _points(training, "lr_effective")}, logarithmic=True)
    yield chart("gradient norm", {"": _points(training, "grad_norm")}, logarithmic=True)


def _keys(rows: list[Row]) -> list[str]:
    """Return every key of the rows, in the order in which they first appear."""
    return list(dict.fromkeys(key for row in rows for key in row))


def _is_built_in(key: str) -> bool:
    return key in _BUILT_IN_KEYS or key.startswith(("lr/", "loss_by_noise/"))


def _points(rows: list[Row], key: str) -> Points:
    """Return (step, value) for each row that has a value for `key`."""
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def _loss_by_noise(row: Row) -> Points:
    """Return (number of the band of noise levels, held-out loss) at one milestone."""
    points = []
    for key, loss in row.items():
        if key.startswith(_BY_NOISE) and loss is not None:
            points.append((int(key.removeprefix(_BY_NOISE)), loss))
    return points


def _samples(folder: RunFolder) -> str:
    """Return the section of sample grids, with a slider that picks one, or "" if there are none."""
    paths = [path for _, path in sorted(folder.numbered("sample", "png").items())]
    frames = []
    for path in _spread(paths, _MOST_GRIDS):
        with suppress(OSError), Image.open(path, formats=["PNG"]) as grid:
            frames.append(f'<img alt="" src="{_data_url(grid)}"><figcaption>{path.name}</figcaption>')
    if not frames:
        return ""
    last = len(frames) - 1
    figures = []
    for index, frame in enumerate(frames):
        hidden = " hidden" if index < last else ""
        figures.append(f'<figure class="frame"{hidden}>{frame}</figure>')
    slider = f'<input type="range" max="{last}" value="{last}" aria-label="milestone" autocomplete="off">'
    return f"<h2>Samples</h2>{''.join(figures)}{slider}<script>{_SCRIPT}</script>"


def _data_url(grid: Image.Image) -> str:
    """Return a grid as a data: URL. A large one is shrunk, in place."""
    kind = "png" if max(grid.size) <= _LONGEST_PNG_SIDE or grid.mode == "RGBA" else "jpeg"
    grid.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    grid.save(file, kind, quality=_JPEG_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _scores(path: Path) -> str:
    """Return the section of the last evaluation's scores, or "" if they cannot be read."""
    with suppress(OSError, ValueError):
        scores = json.loads(path.read_bytes())
        best_guided = scores.pop("best_guided", {})
        scores |= {f"best guided: {key}": value for key, value in best_guided.items()}
        shown = {key: value for key, value in scores.items() if key != "trials" and value is not None}
        return f"<h2>The last evaluation</h2>{_table(shown)}"
    return ""


def _table(values: Mapping[str, object]) -> str:
    """Return an HTML table with a row for each key and its value."""
    rows = []
    for key, value in values.items():
        text = f"{value:.5g}" if isinstance(value, float) else str(value)[:_LONGEST_CELL]
        rows.append(f"<tr><th>{escape(key)}<td>{escape(text)}")
    return f"<table>{''.join(rows)}</table>"


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Return up to `most` of the items, evenly spread, with the first and the last."""
    if len(items) <= most:
        return items
    last = len(items) - 1
    return [items[index * last // (most - 1)] for index in range(most)]
