"""Charts and galleries for reports.

They are inline SVG and HTML, so that names can be searched and selected, and a sweep can write many at once.
"""

import base64
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from core.data.images import encode_png, resize
from core.reporting.markup import Html, tag

_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #5d3a9b #333 #8c564b #9a0 #e0f #999".split()
_LABEL_COLOURS = np.array([list(bytes.fromhex(colour[1:])) for colour in _COLOURS[:7]], np.uint8)
_FROM_A_CORNER = ((0.8, -0.24, 0.55), (0, 0.92, 0.4), (-0.6, -0.32, 0.73))
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 344, 8, 208
_MOST_POINTS = 400


class Tile(NamedTuple):
    """A picture, uint8 [H, W] or [H, W, 3], and the text under it."""

    pixels: np.ndarray
    caption: str = ""


def titled(title: str, *content: Any) -> Html:
    """A figure with its heading."""
    return tag("div", tag("h3", title), *content)


def _ticks(low: float, high: float) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return (step * multiple for multiple in range(math.ceil(low / step), math.floor(high / step) + 1))


def chart(title: str, series: Mapping[str, Any], x_label: str, *, lines: bool = True) -> Html:
    """Named series of (x, y) points, as lines or else dots. A long line is thinned by averaging."""
    points = {name: np.asarray(x, float).reshape(-1, 2) for name, x in series.items()}
    points = {name: x[(np.abs(x) < 1e300).all(1)] for name, x in points.items()}
    if not len(everything := np.concatenate([np.empty((0, 2)), *points.values()])):
        return titled(title, "No finite values.")
    span = np.ptp(everything, axis=0)
    margin = np.where(span > 0, 0.03 * span, 0.2 * np.abs(everything[0])) + 1e-12
    low, high = everything.min(0) - margin, everything.max(0) + margin

    def place(values: Any) -> np.ndarray:
        return ([_LEFT, _BOTTOM] + (values - low) / (high - low) * [_RIGHT - _LEFT, _TOP - _BOTTOM]).round(1)

    parts = [tag("text", x_label, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 28, text_anchor="middle")]
    for tick in _ticks(low[0], high[0]):
        x = place(np.array([tick, low[1]]))[0]
        parts += [
            tag("path", d=f"M{x} {_TOP}V{_BOTTOM}", stroke="#eee"),
            tag("text", f"{tick:g}", x=x, y=_BOTTOM + 14, text_anchor="middle"),
        ]
    for tick in _ticks(low[1], high[1]):
        y = place(np.array([low[0], tick]))[1]
        parts += [
            tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", stroke="#eee"),
            tag("text", f"{tick:g}", x=_LEFT - 4, y=y + 4, text_anchor="end"),
        ]
    legend = []
    for number, (name, values) in enumerate(points.items()):
        colour, joined = _COLOURS[number % len(_COLOURS)], lines and len(values) > 1
        if joined and len(values) > _MOST_POINTS:
            values = np.array([run.mean(0) for run in np.array_split(values, _MOST_POINTS)])
        places = ("L" if joined else "h0M").join(f"{x} {y}" for x, y in place(values))
        style = {
            "fill": "none",
            "stroke": colour,
            "stroke_width": 1.6 if joined else 5,
            "stroke_linecap": "round",
        }
        parts.append(tag("path", tag("title", name), d=places and f"M{places}h0", **style))
        legend.append(tag("span", tag("b", "■\u00a0", style=f"color:{colour}"), name, " "))
    return titled(
        title,
        tag("svg", *parts, width=_RIGHT + 16, height=_BOTTOM + 32),
        tag("div", *legend if len(legend) > 1 else (), class_="legend"),
    )


def matrix(title: str, counts: np.ndarray, names: Sequence[str]) -> Html:
    """Counts [C, C] as a table, shaded by each row's shares."""
    rows = [tag("tr", tag("th"), *(tag("th", name) for name in names))]
    for name, row in zip(names, counts.tolist(), strict=True):
        cells = (
            tag("td", x or "", style=f"background:rgba(0,114,178,{0.6 * (x / max(1, sum(row))) ** 0.5:.2f})")
            for x in row
        )
        rows.append(tag("tr", tag("th", name), *cells))
    return titled(title, tag("table", *rows, class_="matrix long" if max(map(len, names)) > 3 else "matrix"))


def gallery(title: str, tiles: Iterable[Tile]) -> Html:
    """Pictures with their captions."""

    def figure(tile: Tile) -> Html:
        source = f"data:image/png;base64,{base64.b64encode(encode_png(tile.pixels)).decode()}"
        return tag("figure", tag("img", src=source, alt=""), tag("figcaption", tile.caption))

    return titled(title, tag("div", *map(figure, tiles), class_="gallery"))


def thumbnail(image: Tensor) -> np.ndarray:
    """A tile's pixels from a uint8 image [C, H, W], at most 128 high."""
    scale = min(1, 128 / image.shape[1])
    small = resize(image.cpu(), round(scale * image.shape[1]), max(1, round(scale * image.shape[2])))
    return small.permute(1, 2, 0).squeeze(2).numpy()


def dots(points: Tensor, side: int = 128, labels: Tensor | None = None) -> np.ndarray:
    """A tile's pixels from a cloud [N, 3] with y up, seen from above one corner.

    Nearer points are darker. Given `labels` [N], the picture is RGB, with a colour for each label.
    """
    turned = points.cpu().double().numpy() @ np.array(_FROM_A_CORNER)
    turned -= (turned.max(0) + turned.min(0)) / 2
    x, y, depth = (turned / max(np.abs(turned).max(), 1e-12) + 1).T / 2
    values = (190 * (1 - depth)).astype(np.uint8)
    size = 2
    if labels is not None:
        values, size = _LABEL_COLOURS[labels.cpu().numpy() % len(_LABEL_COLOURS)], max(3, side // 96)
    pixels = np.full((side, side, *values.shape[1:]), 255, np.uint8)
    rows, columns = ((1 - y) * (side - size)).astype(int), (x * (side - size)).astype(int)
    for point in depth.argsort():  # Nearer points cover farther ones.
        pixels[rows[point] : rows[point] + size, columns[point] : columns[point] + size] = values[point]
    return pixels
