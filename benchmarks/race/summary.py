"""A table and a plot from the race's results."""

from collections import defaultdict
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.race.entrants import OURS, USUAL_CORES, USUAL_SAMPLES, Row
from benchmarks.race.judges import FEW, JUDGES

_COLUMNS = ["Set", "Entrant", "Minutes", "Seconds taken", "Seeds", "Samples", *JUDGES.values(), f"Both at {FEW}"]
_SETS = {"fashion": "Fashion-MNIST", "tiles": "Colour tiles"}
_COLOURS = {OURS: "#d9480f", "diffusers": "#1971c2", "denoising-diffusion-pytorch": "#2b8a3e"}

# In inches.
_WIDTH = 9
_HEIGHT_OF_A_SET = 3.1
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
    """Return a table of Frechet distances: their mean over seeds and its range, then the means of the first few."""
    lines = [f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|"]
    lines += [f"| {' | '.join(_cells(point))} |" for point in _points(rows)]
    return "\n".join(lines)


def _cells(point: Point) -> list[str]:
    first = point[0]
    return [
        first["images"],
        first["name"],
        f"{first['minutes']:g}" + ("" if first["finished"] else ", in mid-run"),
        ", ".join(f"{row['seconds']:.0f}" for row in point),
        str(len(point)),
        str(first["samples"]),
        *(_mean_and_range([row[judge]["frechet"] for row in point]) for judge in JUDGES),
        ", ".join(f"{mean(row[judge]['frechet_of_few'] for row in point):.0f}" for judge in JUDGES),
    ]


def _mean_and_range(values: list[float]) -> str:
    spread = f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else ""
    return f"{mean(values):.1f}{spread}"


def _is_plotted(row: Row) -> bool:
    """Return whether a row has the usual samples and cores, and if it is ours, was drawn as by default."""
    is_variant_of_ours = row["tool"] == OURS and row["name"] != OURS
    return row["samples"] == USUAL_SAMPLES and row["cores"] == USUAL_CORES and not is_variant_of_ours


def plot(rows: list[Row]) -> Figure | None:
    """Return a chart of distance against time for each set and judge, or None if no row belongs in one."""
    lines: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))  # by set, and then by name
    for point in _points([row for row in rows if _is_plotted(row)]):
        lines[point[0]["images"]][point[0]["name"]].append(point)
    if not lines:
        return None
    figure = Figure((_WIDTH, _HEIGHT_OF_A_SET * len(lines) + _HEIGHT_OF_THE_LEGEND), layout="constrained")
    for images, charts in zip(lines, figure.subplots(len(lines), len(JUDGES), squeeze=False), strict=True):
        for judge, axes in zip(JUDGES, charts, strict=True):
            for line in lines[images].values():
                _draw_line(axes, line, judge)
            _label(axes, f"{_SETS[images]}, {JUDGES[judge]} features")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_line(axes: Axes, line: list[Point], judge: str) -> None:
    """Draw one entrant: a line through its means, and a dot for each seed."""
    first = line[0][0]
    colour = _COLOURS[first["tool"]]
    minutes = [[row["seconds"] / 60 for row in point] for point in line]
    distances = [[row[judge]["frechet"] for row in point] for point in line]
    axes.loglog(list(map(mean, minutes)), list(map(mean, distances)), "o-", color=colour, label=first["name"])
    for point, its_minutes, its_distances in zip(line, minutes, distances, strict=True):
        if not point[0]["finished"]:  # its rate had not yet decayed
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
