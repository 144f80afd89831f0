"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 230, 58, 20, 10, 24
_COLOURS = ("#2a78d6", "#e8590c", "#2f9e44", "#9c36b5", "#868e96")
_MOST_DOTS = 60


def chart(title: str, series: Mapping[str, Points], logarithmic: bool = False) -> str:
    """Empty if there is nothing to draw."""
    series = {name: points for name, points in series.items() if points}
    if not series:
        return ""
    xs, ys = ([point[axis] for points in series.values() for point in points] for axis in (0, 1))
    logarithmic = logarithmic and min(ys) > 0 and max(ys) > 3 * min(ys)
    warp = math.log if logarithmic else float

    def across(x: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * _share(x, min(xs), max(xs))

    def down(y: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * _share(warp(y), low, high)

    low, high = warp(min(ys)), warp(max(ys))
    marks = []
    for y in _log_ticks(min(ys), max(ys)) if logarithmic else _ticks(min(ys), max(ys)):
        marks.append(f'<path class="rule" d="M{_LEFT} {down(y):.1f}H{_WIDTH - _RIGHT}"/>')
        marks.append(f'<text x="{_LEFT - 6}" y="{down(y) + 4:.1f}" text-anchor="end">{y:.4g}</text>')
    for x in (x for x in _ticks(min(xs), max(xs)) if x == round(x)):
        marks.append(f'<text x="{across(x):.1f}" y="{_HEIGHT - 6}" text-anchor="middle">{x:,.0f}</text>')
    legend = []
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        places = [(f"{across(x):.1f}", f"{down(y):.1f}") for x, y in points]
        marks.append(f'<polyline points="{" ".join(map(",".join, places))}" stroke="{colour}"/>')
        marks += [
            f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in places if len(places) <= _MOST_DOTS
        ]
        legend.append(f'<span style="color:{colour}">{escape(name)}</span>')
    return (
        f"<figure><figcaption><b>{escape(title)}</b> {' '.join(legend) if len(legend) > 1 else ''}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(marks)}</svg></figure>'
    )


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _ticks(low: float, high: float) -> list[float]:
    """Up to six round numbers."""
    if high - low <= 1e-9 * abs(high):
        return [low]
    decade = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(gap for gap in (decade, 2 * decade, 5 * decade, 10 * decade) if (high - low) / gap <= 5)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [lead * 10.0**decade for decade in decades for lead in ((1, 2, 5) if len(decades) <= 4 else (1,))]
    return [tick for tick in ticks if low <= tick <= high][:: 1 + len(decades) // 10]
