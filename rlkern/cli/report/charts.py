"""Lays out line charts in SVG units. A chart's size does not grow with the number of steps."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from rlkern.cli.report.runs import Series

POINTS = 120  # in a line
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 8, 168

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    run: int
    dot: bool  # it has one point
    logged: str  # each as the `points` of a polyline
    trend: str


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # place and label
    y_ticks: list[tuple[float, str]]


def _mean(series: Series, start: int, end: int) -> tuple[float, float]:
    return fmean(series.steps[start:end]), fmean(series.values[start:end])


def thin(series: Series) -> Points:
    """The means of at most `POINTS` even stretches."""
    ends = sorted({len(series.steps) * i // POINTS for i in range(POINTS + 1)})
    return [_mean(series, start, end) for start, end in pairwise(ends)]


def _trend(points: Points) -> Points:
    """A moving mean over about a sixth of the line."""
    reach, series = (
        len(points) // 12,
        Series(*(array("d", column) for column in zip(*points, strict=True))),
    )
    return [_mean(series, max(0, i - reach), i + reach + 1) for i in range(len(points))]


def _label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # where `low` is drawn
    end: float

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + (self.end - self.start) * share, 1)

    def ticks(self, least_gap: float = 0) -> list[tuple[float, str]]:
        least_gap = max((self.high - self.low) / 6, least_gap)
        power = 10.0 ** math.floor(math.log10(least_gap))
        gap = next(power * m for m in (1, 2, 5, 10) if power * m >= least_gap)
        values = (
            gap * i for i in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        )
        return [(self.place(value), _label(value)) for value in values]


def _value_axis(low: float, high: float) -> _Axis:
    size, margin = max(abs(low), abs(high)), (high - low) / 20
    if margin <= 1e-5 * size + 1e-30:  # flat, as far as a label can tell
        margin = size / 2 if size > 1e-20 else 1
    return _Axis(low - margin, high + margin, BOTTOM, TOP)


def chart(title: str, curves: Mapping[int, Series]) -> Chart:
    """`curves` is by the run's index."""
    thinned = {run: thin(series) for run, series in curves.items()}
    values = [value for points in thinned.values() for _, value in points]
    across = _Axis(0, max(1, *(max(series.steps) for series in curves.values())), LEFT, RIGHT)
    down = _value_axis(min(values), max(values))

    def drawn(points: Points) -> str:
        # The first point is given twice, so that a line of one point shows as a dot.
        return " ".join(f"{across.place(x):g},{down.place(y):g}" for x, y in points[:1] + points)

    lines = [
        Line(run, len(points) == 1, drawn(points), drawn(_trend(points)))
        for run, points in thinned.items()
    ]
    return Chart(title, lines, across.ticks(least_gap=1), down.ticks())
