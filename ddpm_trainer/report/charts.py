"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

Points = Sequence[tuple[float, float]]
"""The (x, y) of one line."""

# The picture, and the margins around the plot, in SVG units.
_WIDTH = 440
_HEIGHT = 230
_LEFT = 58
_RIGHT = 20
_TOP = 10
_BOTTOM = 24
_LABEL_GAP = 6
_LABEL_DROP = 4  # from a rule to the baseline of its label, which centres the text on it

_COLOURS = ("#2a78d6", "#e8590c", "#2f9e44", "#9c36b5", "#868e96")
_MOST_DOTS = 60  # a line with more points is shown without dots

_LEAST_LOGARITHMIC_RATIO = 3  # of the highest value to the lowest
_FLAT_RANGE = 1e-9  # a range that is this small beside its values gets one tick
_MOST_TICK_GAPS = 5
_MOST_SUBDIVIDED_DECADES = 4
_DECADES_BEFORE_THINNING = 10


def chart(title: str, series: Mapping[str, Points], *, logarithmic: bool = False) -> str:
    """Return an HTML figure with a line for each series, or "" if none has a point.

    `logarithmic` allows a logarithmic y axis, which is used if the values are positive and far enough apart.
    """
    series = {name: points for name, points in series.items() if points}
    if not series:
        return ""
    axes = _Axes([point for points in series.values() for point in points], logarithmic=logarithmic)
    marks = axes.marks()
    legend = []
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        marks += _line_marks(points, colour, axes)
        legend.append(f'<span style="color:{colour}">{escape(name)}</span>')
    shown_legend = " ".join(legend) if len(legend) > 1 else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b> {shown_legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(marks)}</svg></figure>'
    )


class _Axes:
    """The two axes of a chart, which just hold all its points."""

    def __init__(self, points: Points, *, logarithmic: bool) -> None:
        self._x_low = min(x for x, _ in points)
        self._x_high = max(x for x, _ in points)
        self._y_low = min(y for _, y in points)
        self._y_high = max(y for _, y in points)
        self._logarithmic = logarithmic and self._y_low > 0 and self._y_high > _LEAST_LOGARITHMIC_RATIO * self._y_low

    def svg_x(self, x: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * _fraction(x, self._x_low, self._x_high)

    def svg_y(self, y: float) -> float:
        warp = math.log if self._logarithmic else float
        fraction = _fraction(warp(y), warp(self._y_low), warp(self._y_high))
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * fraction

    def marks(self) -> list[str]:
        """Return the SVG of the horizontal rules and of the labels on both axes."""
        marks = []
        y_ticks = _log_ticks if self._logarithmic else _ticks
        for y in y_ticks(self._y_low, self._y_high):
            down = self.svg_y(y)
            marks.append(f'<path class="rule" d="M{_LEFT} {down:.1f}H{_WIDTH - _RIGHT}"/>')
            baseline = down + _LABEL_DROP
            marks.append(f'<text x="{_LEFT - _LABEL_GAP}" y="{baseline:.1f}" text-anchor="end">{y:.4g}</text>')
        for x in _ticks(self._x_low, self._x_high):
            if x == round(x):
                across = self.svg_x(x)
                marks.append(f'<text x="{across:.1f}" y="{_HEIGHT - _LABEL_GAP}" text-anchor="middle">{x:,.0f}</text>')
        return marks


def _line_marks(points: Points, colour: str, axes: _Axes) -> list[str]:
    """Return the SVG of one line, and of its dots if they are few."""
    places = [(f"{axes.svg_x(x):.1f}", f"{axes.svg_y(y):.1f}") for x, y in points]
    corners = " ".join(f"{x},{y}" for x, y in places)
    marks = [f'<polyline points="{corners}" stroke="{colour}"/>']
    if len(places) <= _MOST_DOTS:
        marks += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places]
    return marks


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
