"""A line chart as inline SVG. It is drawn at every refresh of a live page, which matplotlib would be too slow for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise

Point = tuple[float, float]
COLOURS = ("#2f6fde", "#e07b1a", "#1a9c6b", "#c9418f", "#8a63d2", "#b59a00", "#1aa3b8", "#d24a43")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 250, 58, 14, 18, 36
_MOST_POINTS = 1000
_LOGARITHMIC_FROM = 50
_FEW_POINTS = 40  # each gets a dot, which shows its value under the pointer


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    is_faint: bool = False


@dataclass(frozen=True)
class Frame:
    """What all of a run's charts share."""

    steps: int
    averaging_from: int | None
    restarts: Sequence[int]
    words: dict[str, str]


def text(value: object) -> str:
    """For HTML. The web form's pages pass through templates too, so their signs are escaped as well."""
    return escape(str(value)).translate({ord(sign): f"&#{ord(sign)};" for sign in "{}$`"})


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers that reach from `low` or below to `high` or above."""
    if math.isclose(low, high, rel_tol=1e-6):
        low, high = low - (abs(low) / 10 or 0), high + (abs(high) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5.5), whole)
    return [number * gap for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Each stretch keeps its lowest and its highest point, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    edges = [len(points) * number // (_MOST_POINTS // 2) for number in range(_MOST_POINTS // 2 + 1)]
    kept = {pick(points[a:b], key=lambda point: point[1]) for a, b in pairwise(edges) for pick in (min, max)}
    return sorted({points[0], points[-1], *kept})


def _number(value: float) -> str:
    if abs(value) >= 1000 and abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e-0", "e-") if 0 < abs(value) < 1e-4 else f"{value:.6g}"


def chart(title: str, series: Sequence[Series], frame: Frame, from_zero: bool = False, is_loss: bool = False) -> str:
    values = [value for line in series for _, value in line.points]
    # On a plain axis, a loss that falls this far would lie flat for most of the run.
    is_logarithmic = is_loss and 0 < min(values) < max(values) / _LOGARITHMIC_FROM
    scaled: Callable[[float], float] = math.log10 if is_logarithmic else float
    levels = ticks(scaled(min([*values, *[0] * from_zero])), scaled(max(values)), whole=is_logarithmic)
    low, high = levels[0], levels[-1]
    levels = [10.0**power for power in levels] if is_logarithmic else levels
    right, bottom, steps = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM, max(frame.steps, 1)

    def x(step: float) -> float:
        return round(_LEFT + step / steps * (right - _LEFT), 1)

    def y(value: float) -> float:
        return round(bottom - (scaled(value) - low) / (high - low) * (bottom - _TOP), 1)

    def parts() -> Iterator[str]:
        if frame.averaging_from:
            start = x(frame.averaging_from - 1)
            yield f'<rect class="swa" x="{start}" y="{_TOP}" width="{right - start:.1f}" height="{bottom - _TOP}"/>'
            yield f'<text x="{right}" y="{_TOP - 5}" text-anchor="end" class="swa-name">SWA</text>'
        for level in levels:
            yield f'<path class="grid" d="M{_LEFT} {y(level)}H{right}"/>'
            yield f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{_number(level)}</text>'
        for step in (step for step in ticks(0, steps, whole=True) if step <= steps):
            yield f'<text x="{x(step)}" y="{bottom + 16}" text-anchor="middle">{step:,.0f}</text>'
        yield f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 3}" text-anchor="middle">{frame.words["step"]}</text>'
        for step in frame.restarts:
            tip = f"<title>{frame.words['restart']}: {step}</title>"
            yield f'<path class="restart" d="M{x(step)} {_TOP}V{bottom}">{tip}</path>'
        for line, colour in _coloured(series):
            points = thinned(line.points)
            path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
            yield f'<polyline class="{"faint" if line.is_faint else "line"}" stroke="{colour}" points="{path}"/>'
            for step, value in points if len(points) <= _FEW_POINTS else ():
                tip = f"<title>{text(line.name)}, {step:g}: {value:.5g}</title>"
                yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour}">{tip}</circle>'

    keys = [
        f'<span><i style="background:{c}"></i>{text(line.name)}</span>'
        for line, c in _coloured(series)
        if not line.is_faint and line.name
    ]
    keys += [f'<span><i class="restart"></i>{frame.words["restart"]}</span>'] * bool(frame.restarts)
    return (
        f'<figure class="chart"><figcaption>{text(title)}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(title)}">{"".join(parts())}</svg>'
        f'<div class="keys">{"".join(keys)}</div></figure>'
    )


def _coloured(series: Sequence[Series]) -> Iterator[tuple[Series, str]]:
    """A faint line has the colour of the one that follows it."""
    number = 0
    for line in series:
        yield line, COLOURS[number % len(COLOURS)]
        number += not line.is_faint


STYLE = """
.chart { margin: 0; }
.chart figcaption { font-weight: 600; }
.chart svg { width: 100%; display: block; overflow: visible; }
.chart svg text { font-size: 12px; fill: currentColor; opacity: .7; }
.chart svg .grid { stroke: currentColor; opacity: .13; }
.chart svg .line, .chart svg .faint { fill: none; stroke-width: 1.8; stroke-linejoin: round; }
.chart svg .faint { stroke-width: 1; opacity: .3; }
.chart svg .swa { fill: #1a9c6b; opacity: .11; }
.chart svg .swa-name { fill: #1a9c6b; opacity: 1; font-weight: 600; }
.chart svg .restart { stroke: #d24a43; stroke-dasharray: 4 3; stroke-width: 1.3; }
.chart .keys { display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px; padding-left: 11%; }
.chart .keys i { display: inline-block; width: 16px; height: 3px; margin-right: 6px; vertical-align: middle; }
.chart .keys i.restart { height: 0; border-top: 2px dashed #d24a43; }
"""
