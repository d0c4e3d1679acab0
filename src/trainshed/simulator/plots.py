"""Step plots as inline SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 560, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 540, 12, 208


class Series(NamedTuple):
    style: str
    """A class of the page's style sheet."""
    points: Sequence[tuple[float, float]]
    """Each value holds until the next point."""


class Axis(NamedTuple):
    label: str
    ticks: Sequence[tuple[float, str]]
    """From 0 to the axis's end."""


def linear(label: str, most: float, text: Callable[[float], str] = "{:,.10g}".format) -> Axis:
    """With round ticks that reach `most`."""
    most = most or 1
    power = 10 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= most)
    return Axis(label, [(step * n, text(step * n)) for n in range(math.ceil(most / step) + 1)])


def plot(title: str, x: Axis, y: Axis, series: Sequence[Series]) -> str:
    drawing = "".join(_drawing(x, y, series))
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}">{drawing}</svg></figure>'
    )


def _drawing(x: Axis, y: Axis, series: Sequence[Series]) -> Iterator[str]:
    def across(value: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * value / x.ticks[-1][0]:.1f}"

    def up(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * value / y.ticks[-1][0]:.1f}"

    for value, text in y.ticks:
        yield f'<path class="grid" d="M{_LEFT} {up(value)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 6}" y="{up(value)}" dy="4" text-anchor="end">{escape(text)}</text>'
    for value, text in x.ticks:
        yield f'<text x="{across(value)}" y="{_BOTTOM + 17}" text-anchor="middle">{escape(text)}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x.label)}</text>'
    yield f'<text transform="translate(11 {(_TOP + _BOTTOM) // 2}) rotate(-90)" text-anchor="middle">'
    yield f"{escape(y.label)}</text>"
    for style, points in series:
        if points:
            steps = "".join(f"H{across(a)}V{up(b)}" for a, b in points[1:])
            yield f'<path class="line {escape(style)}" d="M{across(points[0][0])} {up(points[0][1])}{steps}"/>'
