"""The point encoder with upstream's segmentation head.

A cloud has N points and G patches. Logits are computed at Q query points, for the P parts of all categories.
"""

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import Dropout, no_autocast
from projects.vipformer.configs import tapped_layers
from projects.vipformer.model.encoders import PointEncoder

_NEIGHBOURS = 3
_CATEGORY_WIDTH = 64


def interpolation_weights(queries: Tensor, centres: Tensor) -> Tensor:
    """The weights [B, Q, G] of PointNet++'s feature propagation (Qi et al., 2017). Each row sums to 1.

    Of `centres` [B, G, 3], the three nearest to each of `queries` [B, Q, 3] weigh ∝ 1 / (distance² + 1e-8).
    """
    with no_autocast(queries):
        queries = full_precision(queries)
        centres = full_precision(centres)
        offsets = [queries[:, :, None, axis] - centres[:, None, :, axis] for axis in range(3)]
        squared_distances = torch.stack([offset.square() for offset in offsets]).sum(0)
        nearest, indices = squared_distances.topk(min(_NEIGHBOURS, centres.shape[1]), largest=False)
        # Not 1 / (nearest + 1e-8): the ONNX optimiser takes so small a term for 0, and drops it.
        weights = 1 / (1e8 * nearest + 1)
        return torch.zeros_like(squared_distances).scatter(2, indices, weights / weights.sum(2, keepdim=True))


def _norm_relu(batch_norm: nn.Module, x: Tensor) -> Tensor:
    """Batch norm and ReLU of [B, Q, channels], with statistics over all the points of the batch."""
    return batch_norm(x.flatten(0, 1)).relu().view_as(x)


class PartHead(nn.Module):
    """Classifies points from the tokens around them, from all the tokens, and from the shape's category.

    With F the tapped layers' tokens side by side, and MLPs of batch norm and ReLU:

        local = MLP([query; F interpolated at the query])
        logits = MLP([local; max F; mean F; the category's embedding])
    """

    def __init__(self, options: ConfigDict, categories: int, parts: int) -> None:
        super().__init__()
        token_width = len(tapped_layers(options)) * options.width
        hidden = options.mlp_ratio * options.width
        local_width, first_width, second_width = options.part_widths
        self.categories = categories
        self.norm = nn.LayerNorm(options.width)
        self.category = nn.Sequential(
            nn.Linear(categories, _CATEGORY_WIDTH, bias=False),
            nn.BatchNorm1d(_CATEGORY_WIDTH),
            nn.LeakyReLU(0.2),
        )
        self.spread1 = nn.Linear(3 + token_width, hidden)
        self.spread_bn1 = nn.BatchNorm1d(hidden)
        self.spread2 = nn.Linear(hidden, local_width)
        self.spread_bn2 = nn.BatchNorm1d(local_width)
        self.fc1 = nn.Linear(local_width + 2 * token_width + _CATEGORY_WIDTH, first_width)
        self.bn1 = nn.BatchNorm1d(first_width)
        self.dropout = Dropout(options.part_dropout)
        self.fc2 = nn.Linear(first_width, second_width)
        self.bn2 = nn.BatchNorm1d(second_width)
        self.fc3 = nn.Linear(second_width, parts)

    def forward(self, taps: list[Tensor], centres: Tensor, queries: Tensor, category: Tensor) -> Tensor:
        """Logits [B, Q, P].

        Args:
            taps: Each tapped layer's tokens [B, G, D].
            centres, queries: Coordinates [B, G, 3] and [B, Q, 3].
            category: Indices [B].
        """
        tokens = torch.cat([self.norm(tap) for tap in taps], 2)
        local = self._local_features(tokens, centres, queries)
        one_hot = category[:, None] == torch.arange(self.categories, device=category.device)
        shape = torch.cat([tokens.amax(1), tokens.mean(1), self.category(one_hot.to(queries.dtype))], 1)

        # fc1([local; shape]), whose second part is computed once for each shape.
        local_weight, shape_weight = self.fc1.weight.tensor_split([local.shape[2]], 1)
        x = local @ local_weight.T + (shape @ shape_weight.T + self.fc1.bias)[:, None]
        x = self.dropout(_norm_relu(self.bn1, x))
        return self.fc3(_norm_relu(self.bn2, self.fc2(x)))

    def _local_features(self, tokens: Tensor, centres: Tensor, queries: Tensor) -> Tensor:
        # spread1([query; interpolated tokens]). A linear map commutes with interpolation, so it is applied
        # first, to the few tokens.
        query_weight, token_weight = self.spread1.weight.tensor_split([3], 1)
        mapped = tokens @ token_weight.T
        interpolated = interpolation_weights(queries, centres).to(mapped.dtype) @ mapped
        x = interpolated + queries @ query_weight.T + self.spread1.bias
        x = _norm_relu(self.spread_bn1, x)
        return _norm_relu(self.spread_bn2, self.spread2(x))


class Segmenter(nn.Module):
    """The `point` encoder, and the `parts` head."""

    def __init__(self, options: ConfigDict, categories: int, parts: int, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, projected=False, channels=channels)
        self.parts = PartHead(options, categories, parts)
        self.taps = tapped_layers(options)

    def forward(self, points: Tensor, category: Tensor, queries: Tensor | None = None) -> Tensor:
        """Logits [B, Q, P] at `queries` [B, Q, 3], by default the cloud's own `points` [B, N, C]."""
        centres, states = self.point.hidden_states(points, None, max(self.taps))
        if queries is None:
            queries = points[..., :3]
        return self.parts([states[tap] for tap in self.taps], centres, queries, category)
