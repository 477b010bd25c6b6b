"""The point encoder with upstream's segmentation head. N is a cloud's points, and G its patches."""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import Dropout, no_autocast
from projects.vipformer.model import PointEncoder

_NEIGHBOURS, _CATEGORY_WIDTH = 3, 64


def taps_of(options: ConfigDict) -> tuple[int, ...]:
    """The self-attention layers whose outputs the head reads, from 1.

    By default up to three, evenly spaced.
    """
    return tuple(options.taps) or tuple(sorted({-(-options.layers * third // 3) for third in (1, 2, 3)}))


def interpolation(points: Tensor, centres: Tensor) -> Tensor:
    """Weights [B, N, G] that sum to 1: ∝ 1 / (d² + 1e-8) for a point's three nearest centres."""
    with no_autocast(points):
        axes = zip(full_precision(points).unbind(2), full_precision(centres).unbind(2), strict=True)
        squares = torch.stack([(own[:, :, None] - other[:, None]).square() for own, other in axes]).sum(0)
        nearest, places = squares.topk(min(_NEIGHBOURS, centres.shape[1]), largest=False)
        weights = 1 / (nearest + 1e-8)
        return torch.zeros_like(squares).scatter(2, places, weights / weights.sum(2, keepdim=True))


def _per_point(layer: nn.Module, x: Tensor) -> Tensor:
    """Batch norm and ReLU on [B, N, C], with statistics over all the points of the batch."""
    return layer(x.flatten(0, 1)).relu().view_as(x)


class PartHead(nn.Module):
    """Tokens at several depths and the shape's category → each point's logits over all parts.

    Args:
        widths: Those of the points' own features, and of the two layers after them; upstream's are 1024, 512,
            256.
    """

    def __init__(self, options: ConfigDict, categories: int, parts: int) -> None:
        super().__init__()
        tapped, hidden = len(taps_of(options)) * options.width, options.mlp_ratio * options.width
        local, first, second = options.part_widths
        self.norm = nn.LayerNorm(options.width)
        self.category = nn.Sequential(
            nn.Linear(categories, _CATEGORY_WIDTH, bias=False),
            nn.BatchNorm1d(_CATEGORY_WIDTH),
            nn.LeakyReLU(0.2),
        )
        self.spread1, self.spread_bn1 = nn.Linear(3 + tapped, hidden), nn.BatchNorm1d(hidden)
        self.spread2, self.spread_bn2 = nn.Linear(hidden, local), nn.BatchNorm1d(local)
        self.fc1, self.bn1 = nn.Linear(local + 2 * tapped + _CATEGORY_WIDTH, first), nn.BatchNorm1d(first)
        self.dropout = Dropout(options.part_dropout)
        self.fc2, self.bn2 = nn.Linear(first, second), nn.BatchNorm1d(second)
        self.fc3 = nn.Linear(second, parts)
        self._categories = categories

    def forward(self, taps: list[Tensor], centres: Tensor, points: Tensor, category: Tensor) -> Tensor:
        """Logits [B, N, parts].

        Each of `taps` is [B, G, D], `centres` [B, G, 3], `points` [B, N, 3] and `category` [B].
        """
        tokens = torch.cat([self.norm(tap) for tap in taps], 2)
        # A linear map commutes with interpolation, so it is applied to the few tokens, before that.
        for_points, for_tokens = self.spread1.weight.tensor_split([3], 1)
        mapped = tokens @ for_tokens.T
        x = (
            interpolation(points, centres).to(mapped.dtype) @ mapped
            + points @ for_points.T
            + self.spread1.bias
        )
        x = _per_point(self.spread_bn2, self.spread2(_per_point(self.spread_bn1, x)))

        one_hot = category[:, None] == torch.arange(self._categories, device=category.device)
        whole = torch.cat([tokens.amax(1), tokens.mean(1), self.category(one_hot.to(points.dtype))], 1)
        for_points, for_whole = self.fc1.weight.tensor_split([x.shape[2]], 1)
        x = x @ for_points.T + (whole @ for_whole.T + self.fc1.bias)[:, None]
        x = self.dropout(_per_point(self.bn1, x))
        return self.fc3(_per_point(self.bn2, self.fc2(x)))


class Segmenter(nn.Module):
    """The `point` encoder, and the `parts` head."""

    def __init__(self, options: ConfigDict, categories: int, parts: int, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, projected=False, channels=channels)
        self.parts = PartHead(options, categories, parts)
        self._taps = taps_of(options)

    def forward(
        self, points: Tensor, category: Tensor, start: Tensor | None = None, queries: Tensor | None = None
    ) -> Tensor:
        """Logits [B, Q, parts] at `queries` [B, Q, 3], which by default are the `points` [B, N, C]."""
        centres, depths = self.point.at_each_depth(points, start, max(self._taps))
        places = points if queries is None else queries
        return self.parts([depths[tap] for tap in self._taps], centres, places[..., :3], category)
