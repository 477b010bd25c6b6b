"""The two heads. Each gives `Outputs`, with boxes (cx, cy, w, h) in the input's pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import global_average
from projects.simrec.boxes import corners
from projects.simrec.models.backbones import leaky_unit, silu_unit
from projects.simrec.models.upsampling import upsample

STRIDE = 32


class Outputs(NamedTuple):
    """A candidate for each of A anchors (1 without anchors) and each cell of an H × W map.

    Attributes:
        raw: [B, A, H, W, 5]: tx, ty, tw, th and the objectness logit.
        boxes: [B, A, H, W, 4].
        mask_logits: [B, 32 H, 32 W], from MCN.
        agreement: [B], MCN's consistency energy, in training.
    """

    raw: Tensor
    boxes: Tensor
    mask_logits: Tensor | None = None
    agreement: Tensor | None = None

    def best(self) -> Tensor:
        """[B, 5]: the corners of the candidate with the highest objectness, and that as a probability."""
        logits, places = self.raw[..., 4].flatten(1).max(1, keepdim=True)
        chosen = self.boxes.flatten(1, 3).gather(1, places[..., None].expand(-1, -1, 4))[:, 0]
        return torch.cat([corners(chosen), logits.sigmoid()], 1)


def cell_origins(raw: Tensor) -> Tensor:
    """[H, W, 2]: each cell's column and row."""
    rows, columns = (torch.arange(size, device=raw.device) for size in raw.shape[2:4])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2)


def _candidates(maps: Tensor) -> Tensor:
    return rearrange(full_precision(maps), "b (a t) y x -> b a y x t", t=5)


def _sizes(raw: Tensor) -> Tensor:
    return raw[..., 2:4].clamp(max=20).exp()  # The cap keeps an area finite.


def decode_anchor_free(maps: Tensor) -> Outputs:
    """From [B, 5, H, W]: centre = 32 · (cell + t), and size = 32 · exp(t)."""
    raw = _candidates(maps)
    return Outputs(raw, STRIDE * torch.cat([cell_origins(raw) + raw[..., :2], _sizes(raw)], 4))


class AnchorFreeHead(nn.Module):
    """SimREC's head, after YOLOX."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(
            silu_unit(channels, width, 1), silu_unit(width, width, 3), silu_unit(width, width, 3)
        )
        self.box, self.objectness = nn.Conv2d(width, 4, 1), nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Outputs:
        x = self.tower(x)
        return decode_anchor_free(torch.cat([self.box(x), self.objectness(x)], 1))


class _Aspp(nn.Module):
    """Atrous spatial pyramid pooling (Chen et al., 2017), to one channel."""

    def __init__(self, channels: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        spread = (leaky_unit(channels, width, 3, dilation=dilation) for dilation in dilations)
        self.branches = nn.ModuleList(
            [leaky_unit(channels, width, 1), *spread, leaky_unit(channels, width, 1)]
        )
        self.out = nn.Conv2d(len(self.branches) * width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        *local, overall = self.branches
        maps = [branch(x) for branch in local]
        return self.out(
            torch.cat([*maps, overall(global_average(x)[:, :, None, None]).expand_as(maps[0])], 1)
        )


def _attended(focus: nn.Module, x: Tensor) -> Tensor:
    """[B, C]: the mean of a map's unit vectors, weighted by the softmax of `focus` over its cells."""
    shares = full_precision(focus(x)).flatten(2).softmax(2)
    return (shares * nn.functional.normalize(full_precision(x)).flatten(2)).sum(2)


class McnHead(nn.Module):
    """Boxes from anchors, after YOLOv3, and a mask. `anchors` alternates widths and heights in pixels."""

    def __init__(
        self, channels: int, width: int, anchors: Sequence[float], dilations: Sequence[int] = (6, 12, 18)
    ) -> None:
        super().__init__()
        self._anchors = [*zip(anchors[::2], anchors[1::2], strict=True)]
        self.box = nn.Conv2d(channels, 5 * len(self._anchors), 1)
        self.aspp = _Aspp(channels, width, dilations)
        self.box_focus, self.mask_focus = (nn.Conv2d(channels, 1, 3, padding=1, bias=False) for _ in range(2))

    def anchor_sizes(self, like: Tensor) -> Tensor:
        """[A, 2]."""
        return torch.tensor(self._anchors, dtype=like.dtype).to(like.device, non_blocking=True)

    def forward(self, coarse: Tensor, fine: Tensor, coarse_spread: Tensor, fine_spread: Tensor) -> Outputs:
        """The maps and the A of the GARANs at strides 32 and 8."""
        raw = _candidates(self.box(coarse))
        centres = STRIDE * (cell_origins(raw) + raw[..., :2].sigmoid())
        boxes = torch.cat([centres, self.anchor_sizes(raw)[:, None, None] * _sizes(raw)], 4)
        masks = upsample(full_precision(self.aspp(fine)), 8)
        if not self.training:
            return Outputs(raw, boxes, masks[:, 0])
        # Σ α_p β_r (1 + cos(a_p, b_r)) / 2 factors into one product of two attended vectors.
        first, second = _attended(self.box_focus, coarse_spread), _attended(self.mask_focus, fine_spread)
        return Outputs(raw, boxes, masks[:, 0], (1 + (first * second).sum(1)) / 2)
