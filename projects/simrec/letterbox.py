"""Fits an image into a square canvas without changing its shape, and takes predictions back out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def _resized(maps: Tensor, height: int, width: int) -> Tensor:
    """Bilinear with half-pixel centres and no antialiasing, as OpenCV's."""
    return torch.nn.functional.interpolate(maps[None].float(), (height, width), mode="bilinear")[0]


class Letterbox(NamedTuple):
    """A `height` × `width` image lies on a canvas of `side`, as `rows` × `columns` at (`top`, `left`)."""

    height: int
    width: int
    side: int
    rows: int
    columns: int
    top: int
    left: int

    @staticmethod
    def fitting(height: int, width: int, side: int) -> "Letterbox":
        """The image as large as fits, in the middle."""
        ratio = width / height
        rows, columns = (side, max(1, int(side * ratio))) if ratio < 1 else (max(1, int(side / ratio)), side)
        return Letterbox(height, width, side, rows, columns, (side - rows) // 2, (side - columns) // 2)

    def _pasted(self, maps: Tensor, fill: int) -> Tensor:
        margins = (
            self.left,
            self.side - self.left - self.columns,
            self.top,
            self.side - self.top - self.rows,
        )
        return torch.nn.functional.pad(_resized(maps, self.rows, self.columns), margins, value=fill)

    def image(self, image: Tensor) -> Tensor:
        """uint8 [3, S, S] from [3, H, W], on mid-grey."""
        return self._pasted(image, 127).round().byte()

    def mask(self, mask: Tensor) -> Tensor:
        """float32 [S, S] from booleans [H, W]. Its edges are soft."""
        return self._pasted(mask[None], 0)[0]

    def box(self, xywh: Sequence[float]) -> Tensor:
        """(cx, cy, w, h) as shares of the canvas, clipped to 0 … 0.99, from a corner and size in pixels."""
        (x, y, w, h), across, down = xywh, self.columns / self.width, self.rows / self.height
        box = [(x + w / 2) * across + self.left, (y + h / 2) * down + self.top, w * across, h * down]
        return (torch.tensor(box) / self.side).clamp(0, 0.99)

    def restore_box(self, corners: Tensor) -> Tensor:
        """Corners [..., 4] on the canvas, in the image's pixels. They are not clipped."""
        offset, scale = [self.left, self.top] * 2, [self.width / self.columns, self.height / self.rows] * 2
        return (corners - corners.new_tensor(offset)) * corners.new_tensor(scale)

    def restore_mask(self, mask: Tensor) -> Tensor:
        """Booleans [S, S] at the image's size, as shares. Any share above 0 counts as the object."""
        inside = mask[None, self.top : self.top + self.rows, self.left : self.left + self.columns]
        return _resized(inside, self.height, self.width)[0]
