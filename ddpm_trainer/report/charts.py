"""The geometry of line charts, which chart.html turns into SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, float]]
"""The (x, y) of one line."""


class Frame(NamedTuple):
    """The size of a chart, and the edges of the plot inside it, in SVG units."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int


class Tick(NamedTuple):
    """A label, and its place along its axis."""

    place: float
    label: str


class Line(NamedTuple):
    """One series, in SVG units."""

    name: str
    colour: str
    corners: Points

    @property
    def dots(self) -> Points:
        return self.corners if len(self.corners) <= _MOST_DOTS else ()


class Chart(NamedTuple):
    """All that a chart shows."""

    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


FRAME = Frame(width=440, height=230, left=58, right=420, top=10, bottom=206)

_COLOURS = (
    "#2a78d6",
    "#e8590c",
    "#2f9e44",
    "#9c36b5",
    "#868e96",
    "#c2255c",
    "#0c8599",
    "#b08900",
    "#8d5a3b",
    "#74b816",
)
_MOST_DOTS = 60  # a line with more points is shown without dots

_LEAST_LOGARITHMIC_RATIO = 3  # of the highest value to the lowest
_FLAT_RANGE = 1e-9  # a range that is this small beside its values gets one tick
_MOST_TICK_GAPS = 5
_MOST_SUBDIVIDED_DECADES = 4
_DECADES_BEFORE_THINNING = 10


def chart(title: str, series: Mapping[str, Points], *, logarithmic: bool = False) -> Chart | None:
    """Return a chart with a line for each series, or None if none has a point.

    `logarithmic` allows a logarithmic y axis, which is used if the values are positive and far enough apart.
    """
    if not any(series.values()):
        return None
    axes = _Axes([point for points in series.values() for point in points], logarithmic=logarithmic)
    lines = [
        Line(name, colour_of(place), [(axes.svg_x(x), axes.svg_y(y)) for x, y in points])
        for place, (name, points) in enumerate(series.items())
        if points
    ]
    return Chart(title, lines, axes.x_ticks(), axes.y_ticks())


def colour_of(place: int) -> str:
    """Return the colour of a series by its place, so that it has the same in every chart."""
    return _COLOURS[place % len(_COLOURS)]


class _Axes:
    """The two axes of a chart, which just hold all its points."""

    def __init__(self, points: Points, *, logarithmic: bool) -> None:
        self._x_low = min(x for x, _ in points)
        self._x_high = max(x for x, _ in points)
        self._y_low = min(y for _, y in points)
        self._y_high = max(y for _, y in points)
        self._logarithmic = logarithmic and self._y_low > 0 and self._y_high > _LEAST_LOGARITHMIC_RATIO * self._y_low

    def svg_x(self, x: float) -> float:
        return round(FRAME.left + (FRAME.right - FRAME.left) * _fraction(x, self._x_low, self._x_high), 1)

    def svg_y(self, y: float) -> float:
        warp = math.log if self._logarithmic else float
        fraction = _fraction(warp(y), warp(self._y_low), warp(self._y_high))
        return round(FRAME.bottom - (FRAME.bottom - FRAME.top) * fraction, 1)

    def x_ticks(self) -> list[Tick]:
        return [Tick(self.svg_x(x), f"{x:,.0f}") for x in _ticks(self._x_low, self._x_high) if x == round(x)]

    def y_ticks(self) -> list[Tick]:
        ticks = _log_ticks if self._logarithmic else _ticks
        return [Tick(self.svg_y(y), f"{y:.4g}") for y in ticks(self._y_low, self._y_high)]


def _fraction(value: float, low: float, high: float) -> float:
    """Return how far `value` is from `low` to `high`, in 0..1. If they are equal, it is in the middle."""
    return (value - low) / (high - low) if high > low else 0.5


def _ticks(low: float, high: float) -> list[float]:
    """Return up to six round numbers between `low` and `high`."""
    span = high - low
    if span <= _FLAT_RANGE * abs(high):
        return [low]
    decade = 10 ** math.floor(math.log10(span / _MOST_TICK_GAPS))
    round_gaps = (decade, 2 * decade, 5 * decade, 10 * decade)
    gap = next(gap for gap in round_gaps if span / gap <= _MOST_TICK_GAPS)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Return powers of ten between `low` and `high`: with 2 and 5 times each if they are few, and thinned if many."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    multiples = (1, 2, 5) if len(decades) <= _MOST_SUBDIVIDED_DECADES else (1,)
    ticks = [multiple * 10.0**decade for decade in decades for multiple in multiples]
    inside = [tick for tick in ticks if low <= tick <= high]
    stride = 1 + len(decades) // _DECADES_BEFORE_THINNING
    return inside[::stride]
