"""Putting the page together. Every piece of a user's text passes through `escape`."""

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

_MOST_GRIDS, _LONGEST_SIDE = 16, 512
_BY_NOISE = "val/loss_by_noise/"
_OURS = ("step", "loss", "lr", "lr_effective", "grad_norm", "ema_decay", "skipped")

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
    """Returns the warning that the page shows, if any."""
    curves, name = read_curves(folder.log), escape(folder.path.resolve().name)
    warning = overfitting_warning(curves)
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{name}</title><style>{_STYLE}</style><h1>{name}</h1><p>Step {step:,}</p>",
        f'<p class="warning">{escape(warning)}</p>' if warning else "",
        _slider(folder),
        f"<h2>Curves</h2><main>{''.join(_charts(curves))}</main>",
        _scores(folder.scores),
        f"<h2>Settings</h2>{_table(settings)}</html>",
    ]
    with atomic_write(folder.report) as file:
        file.write("\n".join(page).encode(errors="replace"))
    return warning


def _charts(curves: Curves) -> Iterable[str]:
    def points(rows: list[Row], name: str) -> Points:
        return [(row["step"], row[name]) for row in rows if row.get(name) is not None]

    training, validation = curves
    logged = dict.fromkeys(name for row in training for name in row if not name.startswith("val/"))
    scored = dict.fromkeys(name.removeprefix("val/") for row in validation for name in row if name.startswith("val/"))
    others = [name for name in logged | scored if name not in _OURS and not name.startswith(("lr/", "loss_by_noise/"))]
    for name in ("loss", *others):
        yield chart(name, {"training": points(training, name), "held out": points(validation, f"val/{name}")}, True)
    slices = {
        f"step {row['step']:,}": [
            (int(name.removeprefix(_BY_NOISE)), value)
            for name, value in row.items()
            if name.startswith(_BY_NOISE) and value is not None
        ]
        for row in _spread(validation, 3)
    }
    yield chart("held-out loss, from most noise to least", slices, True)
    rates = [name for name in logged if name.startswith("lr/")] or ["lr"]
    yield chart("learning rate", {name: points(training, name) for name in rates})
    yield chart("effective rate", {"": points(training, "lr_effective")}, True)
    yield chart("gradient norm", {"": points(training, "grad_norm")}, True)


def _slider(folder: RunFolder) -> str:
    frames = []
    for _, path in _spread(sorted(folder.numbered("sample", "png").items()), _MOST_GRIDS):
        with suppress(OSError), Image.open(path, formats=["PNG"]) as grid:
            frames.append(f'<img alt="" src="{_data_url(grid)}"><figcaption>{path.name}</figcaption></figure>')
    if not frames:
        return ""
    last = len(frames) - 1
    figures = "".join(f'<figure class="frame"{" hidden" * (index < last)}>{each}' for index, each in enumerate(frames))
    slider = f'<input type="range" max="{last}" value="{last}" aria-label="milestone" autocomplete="off">'
    return f"<h2>Samples</h2>{figures}{slider}<script>{_SCRIPT}</script>"


def _data_url(grid: Image.Image) -> str:
    file, kind = io.BytesIO(), "png" if max(grid.size) <= _LONGEST_SIDE // 2 or grid.mode == "RGBA" else "jpeg"
    grid.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    grid.save(file, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _scores(path: Path) -> str:
    with suppress(OSError, ValueError):
        scores = json.loads(path.read_bytes())
        guided = {f"best guided: {key}": value for key, value in scores.pop("best_guided", {}).items()}
        shown = {key: value for key, value in (scores | guided).items() if key != "trials" and value is not None}
        return f"<h2>The last evaluation</h2>{_table(shown)}"
    return ""


def _table(values: Mapping[str, object]) -> str:
    cells = ((key, f"{value:.5g}" if isinstance(value, float) else str(value)[:1000]) for key, value in values.items())
    return f"<table>{''.join(f'<tr><th>{escape(key)}<td>{escape(text)}' for key, text in cells)}</table>"


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Evenly, with the first and the last."""
    return items if len(items) <= most else [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]
