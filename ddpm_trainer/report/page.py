"""The report's page, put together from a run folder. The template, page.html, escapes all that it is given."""

import base64
import io
from collections.abc import Iterable, Mapping
from contextlib import suppress

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.report.charts import FRAME, Chart, Points, chart
from ddpm_trainer.report.curves import Curves, copying_warning, overfitting_warning, points_of, read_curves
from ddpm_trainer.report.history import read_grids, spread
from ddpm_trainer.report.scores import further_tables, main_rows, standing
from ddpm_trainer.report.tables import Rows, cell
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.storage.standing import read_scores

_MOST_GRIDS = 16
_LONGEST_SIDE = 512  # pixels; a larger grid is shrunk
_LONGEST_PNG_SIDE = _LONGEST_SIDE // 2  # a larger grid becomes a JPEG, unless it has transparency
_JPEG_QUALITY = 88
_LONGEST_CELL = 1000  # characters
_MOST_LINES_BY_NOISE = 3
_BY_NOISE = "val/loss_by_noise/"
# What the trainer itself logs. Any other key gets a chart like that of the loss.
_BUILT_IN_KEYS = ("step", "loss", "lr", "lr_effective", "grad_norm", "ema_decay", "skipped")

TEMPLATES = Environment(
    loader=PackageLoader("ddpm_trainer", "report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(folder: RunFolder, settings: Mapping[str, object], step: int, held_out_since: int = 0) -> str | None:
    """Write the run's report.html, and return the page's warning about the held-out loss, if it has one."""
    curves = read_curves(folder.log)
    warning = overfitting_warning(curves, held_out_since)
    scores = read_scores(folder)
    has_inputs = "condition_channels" in settings  # its grids have the real images in them
    page = TEMPLATES.get_template("page.html").render(
        name=folder.path.resolve().name,
        step=step,
        warnings=filter(None, [copying_warning(curves), warning]),
        grids=[(grid, data_url(grid.picture)) for grid in read_grids(folder, _MOST_GRIDS)],
        has_inputs=has_inputs,
        real_images=None if has_inputs else _real_images(folder),
        charts=filter(None, _charts(curves)),
        frame=FRAME,
        scores=_cut_short(main_rows({key: value for key, value in scores.items() if value is not None})),
        standing=standing(scores),
        further_tables=further_tables(scores),
        settings=_cut_short([[key, cell(value, digits=5)] for key, value in settings.items()]),
    )
    with atomic_write(folder.report) as file:
        file.write(encode_text(page))
    return warning


def _charts(curves: Curves) -> Iterable[Chart | None]:
    """Yield the charts in their order on the page. One without data is None."""
    training, validation = curves
    training_keys = [key for key in _keys(training) if not key.startswith("val/")]
    validation_keys = [key.removeprefix("val/") for key in _keys(validation) if key.startswith("val/")]
    validation_keys = [key for key in validation_keys if key != "copies"]
    other_keys = [key for key in dict.fromkeys(training_keys + validation_keys) if not _is_built_in(key)]
    for key in ("loss", *other_keys):
        series = {"training": points_of(training, key), "held out": points_of(validation, f"val/{key}")}
        yield chart(key, series, logarithmic=True)

    yield chart("share of samples that copy a training image", {"": points_of(validation, "val/copies")})

    by_noise = {f"step {row['step']:,}": _loss_by_noise(row) for row in spread(validation, _MOST_LINES_BY_NOISE)}
    yield chart("held-out loss, from most noise to least", by_noise, logarithmic=True)

    rate_keys = [key for key in training_keys if key.startswith("lr/")] or ["lr"]
    yield chart("learning rate", {key: points_of(training, key) for key in rate_keys})
    yield chart("effective rate", {"": points_of(training, "lr_effective")}, logarithmic=True)
    yield chart("gradient norm", {"": points_of(training, "grad_norm")}, logarithmic=True)


def _keys(rows: list[Row]) -> list[str]:
    """Return every key of the rows, in the order in which they first appear."""
    return list(dict.fromkeys(key for row in rows for key in row))


def _is_built_in(key: str) -> bool:
    return key in _BUILT_IN_KEYS or key.startswith(("lr/", "loss_by_noise/"))


def _loss_by_noise(row: Row) -> Points:
    """Return (number of the band of noise levels, held-out loss) at one milestone."""
    losses = {key: loss for key, loss in row.items() if key.startswith(_BY_NOISE) and loss is not None}
    return [(int(key.removeprefix(_BY_NOISE)), loss) for key, loss in losses.items()]


def _real_images(folder: RunFolder) -> str | None:
    """Return the grid of real images as a data: URL, if the run has one."""
    with suppress(OSError), Image.open(folder.real_images, formats=["PNG"]) as grid:
        return data_url(grid)
    return None


def data_url(grid: Image.Image) -> str:
    """Return a grid as a data: URL. A large one is shrunk."""
    grid = grid.copy()
    kind = "png" if max(grid.size) <= _LONGEST_PNG_SIDE or grid.mode == "RGBA" else "jpeg"
    grid.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    grid.save(file, kind, quality=_JPEG_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _cut_short(rows: Rows) -> Rows:
    return [[text[:_LONGEST_CELL] for text in row] for row in rows]
