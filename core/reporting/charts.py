"""Line and scatter charts, drawn by matplotlib as inline SVG.

Titles, labels and legends are HTML around the drawing, so that names in any script can be read and searched.
"""

import functools
import io
import itertools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from core.reporting.markup import Html, render, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PALETTE = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#5d3a9b", "#333333", "#8c564b", "#99aa00", "#ee00ff", "#999999"),
)
"""The first six are Okabe and Ito's, which colour-blind readers can tell apart."""
_MAX_LINE_POINTS = 400
_MAX_MAGNITUDE = 1e300  # An axis's range must not overflow.
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_drawing = threading.Lock()


def chart(title: str, series: Mapping[str, Any], x_label: str, *, lines: bool = True) -> Html:
    """A chart with a legend. Points that are not finite are left out.

    Args:
        series: For each name, N points (x, y), as anything that numpy turns into [N, 2].
        lines: Joins each series' points, and thins a long line by averaging. False draws dots.
    """
    points = {name: _finite_points(values) for name, values in series.items()}
    if not any(len(values) for values in points.values()):
        return titled(title, "No finite values.")
    colours = dict(zip(points, itertools.cycle(PALETTE)))
    with _drawing:
        axes = _empty_axes()
        for name, values in points.items():
            if lines and len(values) > 1:
                axes.plot(*_thinned(values).T, color=colours[name], linewidth=1.2)
            else:
                axes.plot(*values.T, color=colours[name], linestyle="", marker="o", markersize=3)
        svg = _as_svg(axes)
    return titled(title, render("chart", svg=svg, x_label=x_label, colours=colours))


def _finite_points(values: Any) -> np.ndarray:
    points = np.asarray(values, float).reshape(-1, 2)
    is_finite = (np.abs(points) < _MAX_MAGNITUDE).all(1)
    return points[is_finite]


def _thinned(points: np.ndarray) -> np.ndarray:
    """Means of consecutive points, if there are more than a chart can show."""
    if len(points) <= _MAX_LINE_POINTS:
        return points
    return np.array([window.mean(0) for window in np.array_split(points, _MAX_LINE_POINTS)])


@functools.cache
def _shared_axes() -> "Axes":
    """All charts take turns on these, since making axes costs more than drawing on them."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(3.75, 2.3)).add_axes((0.15, 0.1, 0.82, 0.83))
    axes.grid(color="#eeeeee")
    axes.tick_params(labelsize=8, bottom=False, left=False)
    axes.locator_params(nbins=5)
    axes.spines[:].set_visible(False)
    return axes


def _empty_axes() -> "Axes":
    axes = _shared_axes()
    for line in list(axes.lines):
        line.remove()
    axes.relim()
    return axes


def _as_svg(axes: "Axes") -> Html:
    import matplotlib

    document = io.StringIO()
    # Numbers stay text, and the same chart gets the same element ids.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "purestep"}):
        axes.get_figure().canvas.print_figure(document, format="svg", metadata=_NO_METADATA)  # type: ignore[union-attr]
    text = document.getvalue()
    return Html(text[text.index("<svg") :])  # Without the XML prologue, which HTML does not allow.
