"""A table and a plot from the race's results."""

import math
from collections import defaultdict
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.common import Row
from benchmarks.photograph_scores import SAMPLES
from benchmarks.race.entrants import OURS, USUAL_CORES, USUAL_SAMPLES
from benchmarks.race.judges import FEW, JUDGES

_PHOTOGRAPH_SCORES = ("precision", "recall", "coverage", "copies", "colour")
_SETS = {"fashion": "Fashion-MNIST", "tiles": "Colour tiles"}
_COLOURS = {
    OURS: "#d9480f",
    "diffusers": "#1971c2",
    "diffusers, short run": "#74c0fc",
    "denoising-diffusion-pytorch": "#2b8a3e",
    "lightweight-gan": "#9c36b5",
}
"""By an entrant's name, or else by its tool."""

_CHARTS_IN_A_ROW = 2

# In inches.
_WIDTH = 9
_HEIGHT_OF_A_CHART = 3.1
_HEIGHT_OF_THE_LEGEND = 0.4

_MINUTES_SHOWN = (0.7, 40)
_MINUTE_TICKS = [1, 2, 4, 8, 16, 30]
_DISTANCE_TICKS_IN_A_DECADE = (1, 1.5, 2, 3, 5, 7)

Point = list[Row]
"""The rows of one set, name and length: one for each seed."""


def _points(rows: list[Row]) -> list[Point]:
    """Return the rows as points, in order of set, name and length."""
    points = defaultdict(list)
    for row in rows:
        points[row["images"], row["name"], row["minutes"]].append(row)
    return [points[key] for key in sorted(points)]


def tabulate(rows: list[Row]) -> str:
    """Return a Markdown table with a line for each point. A score is its mean over the seeds."""
    table = [_cells(point) for point in _points(rows)]
    if not table:
        return ""
    lines = [f"| {' | '.join(table[0])} |", "|---" * len(table[0]) + "|"]
    lines += [f"| {' | '.join(cells.values())} |" for cells in table]
    return "\n".join(lines)


def _cells(point: Point) -> dict[str, str]:
    """Return a point's cells by their headings."""
    first = point[0]
    cells = {
        "Set": first["images"],
        "Entrant": first["name"],
        "Minutes": f"{first['minutes']:g}" + ("" if first["finished"] else ", in mid-run"),
        "Seconds taken": ", ".join(f"{row['seconds']:.0f}" for row in point),
    }
    return cells | (_scores_of_a_small_set(point) if first["images"] in _SETS else _scores_of_photographs(point))


def _scores_of_a_small_set(point: Point) -> dict[str, str]:
    distances = {title: _mean_and_range([row[judge]["frechet"] for row in point]) for judge, title in JUDGES.items()}
    of_few = ", ".join(f"{mean(row[judge]['frechet_of_few'] for row in point):.0f}" for judge in JUDGES)
    return {"Seeds": str(len(point)), "Samples": str(point[0]["samples"]), **distances, f"Both at {FEW}": of_few}


def _scores_of_photographs(point: Point) -> dict[str, str]:
    scores = [row["dinov2"] for row in point]
    shares = {name.capitalize(): f"{mean(each[name] for each in scores):.2f}" for name in _PHOTOGRAPH_SCORES}
    return {"Distance": ", ".join(f"{each['frechet']:,.0f}" for each in scores), **shares}


def _mean_and_range(values: list[float]) -> str:
    spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
    return f"{mean(values):.1f}{spread}"


def _is_plotted(row: Row) -> bool:
    """Return whether a row has the usual samples and cores, and if it is ours, was drawn as by default."""
    is_variant_of_ours = row["name"].startswith(f"{OURS},")
    return row["samples"] in (USUAL_SAMPLES, SAMPLES) and row["cores"] == USUAL_CORES and not is_variant_of_ours


def plot(rows: list[Row]) -> Figure | None:
    """Return a chart of distance against time for each set and judge, or None if no row belongs in one."""
    charts: dict[tuple[str, str], dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))  # of lines, by name
    for point in _points([row for row in rows if _is_plotted(row)]):
        first = point[0]
        for judge in JUDGES:
            if judge in first:
                charts[first["images"], judge][first["name"]].append(point)
    if not charts:
        return None
    columns = min(len(charts), _CHARTS_IN_A_ROW)
    chart_rows = math.ceil(len(charts) / columns)
    figure = Figure((_WIDTH, _HEIGHT_OF_A_CHART * chart_rows + _HEIGHT_OF_THE_LEGEND), layout="constrained")
    for number, ((images, judge), lines) in enumerate(charts.items(), start=1):
        axes = figure.add_subplot(chart_rows, columns, number)
        for line in lines.values():
            _draw_line(axes, line, judge)
        _label(axes, f"{_SETS.get(images, images)}, {JUDGES[judge]} features")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_line(axes: Axes, line: list[Point], judge: str) -> None:
    """Draw one entrant: a line through its means, and a dot for each seed."""
    first = line[0][0]
    colour = _COLOURS.get(first["name"], _COLOURS[first["tool"]])
    minutes = [[row["seconds"] / 60 for row in point] for point in line]
    distances = [[row[judge]["frechet"] for row in point] for point in line]
    axes.loglog(list(map(mean, minutes)), list(map(mean, distances)), "o-", color=colour, label=first["name"])
    for point, its_minutes, its_distances in zip(line, minutes, distances, strict=True):
        if not point[0]["finished"]:  # a run that was meant to end here might have done better
            axes.plot(mean(its_minutes), mean(its_distances), "o", color=colour, markerfacecolor="white")
        axes.plot(its_minutes, its_distances, ".", color=colour, markersize=3)


def _label(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="minutes of training", ylabel="Frechet distance", xlim=_MINUTES_SHOWN)
    axes.set_xticks(_MINUTE_TICKS)
    axes.yaxis.set_major_locator(LogLocator(subs=_DISTANCE_TICKS_IN_A_DECADE))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
