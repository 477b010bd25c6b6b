"""The heads of SimREC and MCN.

Axes: B examples, C channels, A anchors (1 for SimREC), and a map of H × W cells at stride 32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import global_average
from projects.simrec.model.backbones import leaky_unit, silu_unit
from projects.simrec.model.boxes import corners
from projects.simrec.model.upsampling import upsample

STRIDE = 32
_MASK_STRIDE = 8
_VALUES_PER_BOX = 5  # tx, ty, tw, th and the objectness logit.
_LARGEST_LOG_SIZE = 20  # Keeps a box's area finite.


class Outputs(NamedTuple):
    """A candidate box for each anchor and cell.

    Attributes:
        raw: [B, A, H, W, 5]: the offsets tx, ty, tw, th, and the objectness logit.
        boxes: [B, A, H, W, 4]: (cx, cy, w, h) in the input's pixels.
        mask_logits: [B, 32 H, 32 W], from MCN.
        anchors: [A, 2]: the widths and heights of MCN's anchors, in pixels.
        energy: [B], MCN's consistency energy, in training mode.
    """

    raw: Tensor
    boxes: Tensor
    mask_logits: Tensor | None = None
    anchors: Tensor | None = None
    energy: Tensor | None = None

    def best(self) -> Tensor:
        """[B, 5]: (x1, y1, x2, y2, probability) of each example's candidate with the highest objectness."""
        logits, indices = self.raw[..., 4].flatten(1).max(1, keepdim=True)
        candidates = self.boxes.flatten(1, 3)
        chosen = candidates.gather(1, indices[..., None].expand(-1, -1, 4))[:, 0]
        return torch.cat([corners(chosen), logits.sigmoid()], 1)


def cell_origins(raw: Tensor) -> Tensor:
    """[H, W, 2]: the column and row of each cell of `raw` [B, A, H, W, 5]."""
    rows = torch.arange(raw.shape[2], device=raw.device)
    columns = torch.arange(raw.shape[3], device=raw.device)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2)


def _by_candidate(maps: Tensor) -> Tensor:
    """[B, A, H, W, 5] in at least float32, from [B, 5 A, H, W]."""
    return rearrange(full_precision(maps), "b (a t) y x -> b a y x t", t=_VALUES_PER_BOX)


def _size_factors(raw: Tensor) -> Tensor:
    """exp(tw) and exp(th)."""
    return raw[..., 2:4].clamp(max=_LARGEST_LOG_SIZE).exp()


def decode_anchor_free(maps: Tensor) -> Outputs:
    """Boxes from maps [B, 5, H, W]: centre = 32 · (cell + (tx, ty)), and size = 32 · exp(tw, th)."""
    raw = _by_candidate(maps)
    centres = cell_origins(raw) + raw[..., :2]
    return Outputs(raw, STRIDE * torch.cat([centres, _size_factors(raw)], 4))


class AnchorFreeHead(nn.Module):
    """SimREC's head, which is that of YOLOX (Ge et al., 2021) without classes.

    It takes a map of C = `channels`, and its hidden layers have `width` channels.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.tower = nn.Sequential(
            silu_unit(channels, width, 1), silu_unit(width, width, 3), silu_unit(width, width, 3)
        )
        self.box = nn.Conv2d(width, 4, 1)
        self.objectness = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Outputs:
        """From a map [B, C, H, W]."""
        x = self.tower(x)
        return decode_anchor_free(torch.cat([self.box(x), self.objectness(x)], 1))


class _Aspp(nn.Module):
    """Atrous spatial pyramid pooling (Chen et al., 2017): [B, C, h, w] → logits [B, 1, h, w].

    Its branches are a 1×1 unit, a 3×3 unit for each dilation, and a 1×1 unit on the map's global average.
    """

    def __init__(self, channels: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.branches = nn.ModuleList([leaky_unit(channels, width, 1)])
        for dilation in dilations:
            self.branches.append(leaky_unit(channels, width, 3, dilation=dilation))
        self.branches.append(leaky_unit(channels, width, 1))
        self.out = nn.Conv2d(len(self.branches) * width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        *local_branches, global_branch = self.branches
        maps = [branch(x) for branch in local_branches]
        pooled = global_branch(global_average(x)[:, :, None, None])
        maps.append(pooled.expand_as(maps[0]))
        return self.out(torch.cat(maps, 1))


def _attended_direction(focus: nn.Module, x: Tensor) -> Tensor:
    """[B, C]: Σₚ αₚ xₚ / ‖xₚ‖ over the cells p of a map, where α = softmax(focus(x))."""
    probabilities = full_precision(focus(x)).flatten(2).softmax(2)
    unit_vectors = nn.functional.normalize(full_precision(x)).flatten(2)
    return (probabilities * unit_vectors).sum(2)


class McnHead(nn.Module):
    """MCN's head: boxes as in YOLOv3, a mask from ASPP, and the consistency energy between the two.

    A box has centre = 32 · (cell + σ(tx, ty)), and size = anchor · exp(tw, th). With the softmax weights α
    and β over the cells of the two GARANs' attention maps a and b, the energy is

        E = Σₚᵣ αₚ βᵣ (1 + cos(aₚ, bᵣ)) / 2.

    Args:
        channels: The inputs' C. Each of ASPP's branches has half as many.
        anchors: Width, height, width, height and so on, in pixels.
        dilations: Those of ASPP's 3×3 branches.
    """

    def __init__(self, channels: int, anchors: Sequence[float], dilations: Sequence[int]) -> None:
        super().__init__()
        self._anchors = list(zip(anchors[::2], anchors[1::2], strict=True))
        self.box = nn.Conv2d(channels, _VALUES_PER_BOX * len(self._anchors), 1)
        self.aspp = _Aspp(channels, channels // 2, dilations)
        self.box_focus = nn.Conv2d(channels, 1, 3, padding=1, bias=False)
        self.mask_focus = nn.Conv2d(channels, 1, 3, padding=1, bias=False)

    def forward(
        self, coarse: Tensor, fine: Tensor, coarse_attention: Tensor, fine_attention: Tensor
    ) -> Outputs:
        """From the two GARANs.

        Args:
            coarse, coarse_attention: The box GARAN's output and attention map, [B, C, H, W].
            fine, fine_attention: The mask GARAN's, [B, C, 4 H, 4 W].
        """
        raw = _by_candidate(self.box(coarse))
        centres = STRIDE * (cell_origins(raw) + raw[..., :2].sigmoid())
        anchors = torch.tensor(self._anchors, dtype=raw.dtype).to(raw.device, non_blocking=True)
        boxes = torch.cat([centres, anchors[:, None, None] * _size_factors(raw)], 4)
        mask_logits = upsample(full_precision(self.aspp(fine)), _MASK_STRIDE)[:, 0]
        if not self.training:
            return Outputs(raw, boxes, mask_logits, anchors)

        # E's sum over pairs of cells factors into one dot product.
        box_direction = _attended_direction(self.box_focus, coarse_attention)
        mask_direction = _attended_direction(self.mask_focus, fine_attention)
        energy = (1 + (box_direction * mask_direction).sum(1)) / 2
        return Outputs(raw, boxes, mask_logits, anchors, energy)
