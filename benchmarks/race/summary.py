"""A table and a plot from the race's results."""

from collections import defaultdict
from pathlib import Path
from statistics import mean

JUDGES = {"classifier": "Classifier", "dinov2": "DINOv2"}
_SETS = {"fashion": "Fashion-MNIST", "tiles": "Colour tiles"}
_COLOURS = {"ddpm-trainer": "#d9480f", "diffusers": "#1971c2", "denoising-diffusion-pytorch": "#2b8a3e"}


def _by_point(rows: list[dict]) -> dict[tuple[str, str, float], list[dict]]:
    """The seeds of each set, name and length."""
    points = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["images"], row["name"], row["minutes"])):
        points[row["images"], row["name"], row["minutes"]].append(row)
    return points


def tabulate(rows: list[dict]) -> str:
    """Frechet distances: the mean over seeds and its range, and then the means for the first few samples."""

    def spread(values: list[float]) -> str:
        return f"{mean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")

    lines = [
        "| Set | Entrant | Minutes | Seconds taken | Seeds | Samples | Classifier | DINOv2 | Both at 50 |",
        "|---" * 9 + "|",
    ]
    for (images, name, minutes), seeds in _by_point(rows).items():
        scores = [spread([row[judge]["frechet"] for row in seeds]) for judge in JUDGES]
        few = ", ".join(f"{mean(row[judge]['frechet_of_few'] for row in seeds):.0f}" for judge in JUDGES)
        length = f"{minutes:g}" + ("" if seeds[0]["finished"] else ", in mid-run")
        taken = ", ".join(f"{row['seconds']:.0f}" for row in seeds)
        cells = [images, name, length, taken, len(seeds), seeds[0]["samples"], *scores, few]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _is_plain(row: dict) -> bool:
    return row["tool"] != "ddpm-trainer" or row["name"] == row["tool"]


def plot(rows: list[dict], path: Path) -> None:
    """Only rows with the usual samples and cores, and ours only as it draws by default."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    points = _by_point([row for row in rows if (row["samples"], row["cores"]) == (1000, 2) and _is_plain(row)])
    sets = list(dict.fromkeys(images for images, _, _ in points))
    if not sets:
        return
    figure = Figure((9, 3.1 * len(sets) + 0.4), layout="constrained")
    for images, pair in zip(sets, figure.subplots(len(sets), 2, squeeze=False), strict=True):
        for (judge, title), axes in zip(JUDGES.items(), pair, strict=True):
            for name in dict.fromkeys(name for each, name, _ in points if each == images):
                line = [seeds for key, seeds in points.items() if key[:2] == (images, name)]
                minutes = [[row["seconds"] / 60 for row in seeds] for seeds in line]
                scores = [[row[judge]["frechet"] for row in seeds] for seeds in line]
                colour = _COLOURS[line[0][0]["tool"]]
                axes.loglog(list(map(mean, minutes)), list(map(mean, scores)), "o-", color=colour, label=name)
                for seeds, *each in zip(line, minutes, scores, strict=True):
                    if not seeds[0]["finished"]:  # its rate had not yet decayed
                        axes.plot(*map(mean, each), "o", color=colour, markerfacecolor="white")
                    axes.plot(*each, ".", color=colour, markersize=3)
            axes.set(title=f"{_SETS[images]}, {title} features", xlabel="minutes of training", xlim=(0.7, 40))
            axes.set_ylabel("Frechet distance")
            axes.set_xticks([1, 2, 4, 8, 16, 30])
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
