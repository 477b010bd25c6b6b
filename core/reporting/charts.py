"""Line and scatter charts, as inline SVG.

Titles, labels and legends are HTML around the drawing, so that names in any script can be read and searched.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core.reporting.markup import Html, render, titled

PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#5d3a9b", "#333333", "#8c564b", "#99aa00", "#ee00ff", "#999999"),
)
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
_MAX_LINE_POINTS = 400
_MAX_MAGNITUDE = 1e300  # An axis's range must not overflow.
_MAX_INTERVALS = 5
LONGEST_TICK = 10
# Where the lowest and the highest value of each axis lie, in the pixels of templates/chart.html.
_X_PIXELS = (66, 340)
_Y_PIXELS = (194, 12)


def chart(
    title: str,
    series: Mapping[str, Any],
    x_label: str,
    *,
    lines: bool = True,
    x_ticks: Mapping[float, str] | None = None,
    marks: Sequence[float] = (),
) -> Html:
    """A chart with a legend. Points that are not finite are left out.

    Args:
        series: For each name, N points (x, y), as anything that numpy turns into [N, 2].
        lines: Joins each series' points, and thins a long line by averaging. False draws dots.
        x_ticks: Texts by their places on the x axis, in place of round numbers.
        marks: Places on the x axis that get a red line.
    """
    points = {name: _finite_points(values) for name, values in series.items()}
    if lines:
        points = {name: _thinned(values) for name, values in points.items()}
    if not any(len(values) for values in points.values()):
        return titled(title, "No finite values.")
    all_x, all_y = np.concatenate(list(points.values())).T
    x, y = _Axis(np.append(all_x, marks), _X_PIXELS), _Axis(all_y, _Y_PIXELS)
    if x_ticks:
        texts = (text[:LONGEST_TICK] for text in x_ticks.values())
        x.ticks = dict(zip(x(np.array(list(x_ticks))), texts, strict=True))
    placed = {name: list(zip(x(xy[:, 0]), y(xy[:, 1]), strict=True)) for name, xy in points.items()}
    colours = dict(zip(points, itertools.cycle(PALETTE)))
    axes = {"x": x, "y": y, "x_label": x_label, "marks": x(np.array(marks))}
    return titled(title, render("chart", series=placed, lines=lines, colours=colours, **axes))


class _Axis:
    """Maps values to pixels. `ticks` has the texts of a few round values, by their pixels."""

    def __init__(self, values: np.ndarray, pixels: tuple[int, int]) -> None:
        low, high = float(values.min()), float(values.max())
        if math.isclose(low, high, rel_tol=1e-9, abs_tol=1 / _MAX_MAGNITUDE):
            margin = max(abs(low) / 20, 1 / _MAX_MAGNITUDE) if low else 1
            low, high = low - margin, high + margin
        self._range = (low, high)
        self._pixels = pixels
        shortest = (high - low) / _MAX_INTERVALS
        power = 10.0 ** math.floor(math.log10(shortest))
        interval = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= shortest)
        ticks = interval * np.arange(math.ceil(low / interval), math.floor(high / interval) + 1)
        digits = max(6, 2 + math.ceil(math.log10(max(-low, high) / interval)))
        self.ticks = dict(zip(self(ticks), (f"{tick:.{digits}g}" for tick in ticks), strict=True))

    def __call__(self, values: np.ndarray) -> list[float]:
        return np.interp(values, self._range, self._pixels).round(1).tolist()


def _finite_points(values: Any) -> np.ndarray:
    points = np.asarray(values, float).reshape(-1, 2)
    is_finite = (np.abs(points) < _MAX_MAGNITUDE).all(1)
    return points[is_finite]


def _thinned(points: np.ndarray) -> np.ndarray:
    """Means of consecutive points, if there are more than a chart can show."""
    if len(points) <= _MAX_LINE_POINTS:
        return points
    return np.array([window.mean(0) for window in np.array_split(points, _MAX_LINE_POINTS)])
