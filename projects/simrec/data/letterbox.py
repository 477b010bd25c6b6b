"""Fits an image into a square canvas without changing its proportions, and takes predictions back out."""

from collections.abc import Sequence

import torch
from torch import Tensor

_GREY = 127
_LARGEST_COORDINATE = 0.99  # Upstream's bound, which keeps a box's centre inside the last cell.


def _resized(maps: Tensor, height: int, width: int) -> Tensor:
    """float32 [C, height, width]: bilinear with half-pixel centres and no antialiasing, as in OpenCV."""
    return torch.nn.functional.interpolate(maps[None].float(), (height, width), mode="bilinear")[0]


class Letterbox:
    """Places an image in the middle of a canvas, as large as fits. All attributes are in pixels.

    Attributes:
        height, width: The image's own size, H × W.
        side: The canvas's side, S.
        rows, columns: The image's size on the canvas.
        top, left: The margins above it and to its left.
    """

    def __init__(self, height: int, width: int, side: int) -> None:
        self.height, self.width, self.side = height, width, side
        ratio = width / height
        self.rows = side if ratio < 1 else max(1, int(side / ratio))
        self.columns = max(1, int(side * ratio)) if ratio < 1 else side
        self.top = (side - self.rows) // 2
        self.left = (side - self.columns) // 2

    def _pasted(self, maps: Tensor, fill: int) -> Tensor:
        right = self.side - self.left - self.columns
        bottom = self.side - self.top - self.rows
        resized = _resized(maps, self.rows, self.columns)
        return torch.nn.functional.pad(resized, (self.left, right, self.top, bottom), value=fill)

    def image(self, image: Tensor) -> Tensor:
        """The uint8 canvas [3, S, S] of an image [3, H, W], with grey margins."""
        return self._pasted(image, _GREY).round().byte()

    def mask(self, mask: Tensor) -> Tensor:
        """The float32 canvas [S, S] of a boolean mask [H, W]. Its edges are soft."""
        return self._pasted(mask[None], 0)[0]

    def box(self, xywh: Sequence[float]) -> Tensor:
        """(cx, cy, w, h) in fractions of the canvas, from a top left corner and a size in the image."""
        x, y, w, h = xywh
        scale_x = self.columns / self.width
        scale_y = self.rows / self.height
        centre_x = (x + w / 2) * scale_x + self.left
        centre_y = (y + h / 2) * scale_y + self.top
        box = torch.tensor([centre_x, centre_y, w * scale_x, h * scale_y])
        return (box / self.side).clamp(0, _LARGEST_COORDINATE)

    def restore_box(self, corners: Tensor) -> Tensor:
        """Corners [..., 4] in the image's pixels, from the canvas's. They are not clipped to the image."""
        offset = corners.new_tensor([self.left, self.top] * 2)
        scale = corners.new_tensor([self.width / self.columns, self.height / self.rows] * 2)
        return (corners - offset) * scale

    def restore_mask(self, mask: Tensor) -> Tensor:
        """A soft mask [H, W] in 0 … 1, from a boolean one [S, S] on the canvas."""
        inside = mask[None, self.top : self.top + self.rows, self.left : self.left + self.columns]
        return _resized(inside, self.height, self.width)[0]
