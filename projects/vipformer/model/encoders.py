"""The point and image encoders of ViPFormer (Sun et al., 2023), which share a design but no weights.

An encoder gives the feature h [B, 2D], which probes and classifiers use. Its `projection` maps h to the
z [B, D] that the contrastive losses compare. A cloud has N points of C channels, and G patches of K points.
`options` is the config's `model` section.
"""

import itertools
from typing import cast

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.nn import Block, Linear, in_slices, products
from projects.vipformer.model import geometry
from projects.vipformer.model.trunk import Trunk

_POSITION_WIDTH = 128
_CONTEXT_WIDTH = 64


def head(*widths: int, bias: bool) -> nn.Sequential:
    """An MLP with batch norm, ReLU and a linear layer from each of `widths` to the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.BatchNorm1d(inputs), nn.ReLU(), Linear(inputs, outputs, bias=bias)]
    return nn.Sequential(*layers)


def _pooled(tokens: Tensor) -> Tensor:
    """The feature [B, 2D]: the maximum and the mean of the last layer's tokens [B, G, D], side by side."""
    return torch.cat([tokens.amax(1), tokens.mean(1)], 1)


class _PatchEmbedding(Block):
    """A two-stage PointNet, from patches [B, G, K, C] to tokens [B, G, D].

    Each point has the feature f = first(point), and g is the maximum of f over its patch. The token is the
    patch's maximum of second(join([g; f])).
    """

    def __init__(self, hidden: int, width: int, channels: int = 3) -> None:
        super().__init__()
        self.first = nn.Sequential(
            Linear(channels, hidden // 2),
            nn.BatchNorm1d(hidden // 2),
            nn.ReLU(inplace=True),
            Linear(hidden // 2, hidden),
        )
        self.join = Linear(2 * hidden, 2 * hidden)
        self.second = nn.Sequential(nn.BatchNorm1d(2 * hidden), nn.ReLU(), Linear(2 * hidden, width))

    def forward(self, patches: Tensor) -> Tensor:
        _, groups, size, _ = patches.shape
        joined = self._joined(patches.flatten(0, 2), size)
        norm, relu, last = self.second
        joined = norm(joined.flatten(0, 1)).view_as(joined)

        def pool(x: Tensor) -> Tensor:
            return last(relu(x)).max(1).values

        tokens = in_slices(pool, joined, values_each=size * cast(nn.Linear, last).in_features)
        return tokens.unflatten(0, (-1, groups))

    def _joined(self, points: Tensor, size: int) -> Tensor:
        """join([g; f]) as [B · G, K, 2 · hidden], from points [B · G · K, C], without forming [g; f].

        The half of `join` that acts on g is applied once for each patch. The half that acts on f is
        multiplied into the linear layer that gives f, whose input is narrower.
        """
        linear, norm, relu, _ = self.first
        widen = cast(nn.Linear, self.first[-1])
        narrow = relu(norm(linear(points))).unflatten(0, (-1, size))
        patch_weight, point_weight = self.join.weight.chunk(2, dim=1)
        patch_term = widen(narrow).max(1).values @ patch_weight.T
        patch_term = patch_term + (point_weight @ widen.bias + self.join.bias)
        point_term = products.linear(narrow, point_weight @ widen.weight)
        return point_term.add_(patch_term[:, None])


class PointEncoder(nn.Module):
    """Encodes clouds. Each patch becomes a token, which attends to every point and then to the other tokens.

    Args:
        projected: Whether it has a `projection`, which only pretraining needs.
        channels: C, the values of each point, starting with x, y and z.
    """

    def __init__(self, options: ConfigDict, projected: bool = True, channels: int = 3) -> None:
        super().__init__()
        width = options.width
        self.groups = options.groups
        self.group_size = options.group_size
        self.centring = options.centring
        self.patches = _PatchEmbedding(options.patch_width, width, channels)
        self.positions = nn.Sequential(Linear(3, _POSITION_WIDTH), nn.GELU(), Linear(_POSITION_WIDTH, width))
        self.context = nn.Sequential(
            Linear(channels, _CONTEXT_WIDTH),
            nn.LayerNorm(_CONTEXT_WIDTH),
            nn.ReLU(),
            Linear(_CONTEXT_WIDTH, width),
        )
        self.trunk = Trunk(options)
        if projected:
            self.projection = head(2 * width, width, width, bias=False)

    def forward(self, points: Tensor, start: Tensor | None = None) -> Tensor:
        """Features [B, 2D] of clouds [B, N, C]. Farthest point sampling begins at `start` [B], or at 0."""
        _, states = self.hidden_states(points, start, None)
        return _pooled(states[-1])

    def hidden_states(
        self, points: Tensor, start: Tensor | None, depth: int | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The patches' centres [B, G, 3], and the `Trunk`'s tokens after each layer, down to any `depth`."""
        centres, patches = geometry.group(points, self.groups, self.group_size, self.centring, start)
        # The context's last layer is left to the trunk, which never forms its outputs.
        linear, norm, relu, _ = self.context
        last = cast(nn.Linear, self.context[-1])
        context = relu(norm(linear(points)))
        lift = torch.column_stack([last.weight, last.bias])
        return centres, self.trunk(self.patches(patches), self.positions(centres), context, lift, depth)


class ImageEncoder(nn.Module):
    """Encodes images of one `size`, (height, width). Its patch tokens are also their own context."""

    def __init__(self, options: ConfigDict, size: tuple[int, int]) -> None:
        super().__init__()
        width = options.width
        self.side = options.image_patch
        tokens = size[0] * size[1] // self.side**2
        self.patches = Linear(3 * self.side**2, width)
        self.positions = nn.Parameter(nn.init.normal_(torch.empty(1, tokens, width)))
        self.trunk = Trunk(options)
        self.projection = head(2 * width, width, width, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        """Features [B, 2D] of normalised images [B, 3, H, W]."""
        patches = rearrange(images, "b c (y p) (x q) -> b (y x) (p q c)", p=self.side, q=self.side)
        tokens = self.patches(patches)
        return _pooled(self.trunk(tokens, self.positions, tokens, lift=None, depth=None)[-1])


class Pretrainer(nn.Module):
    """The `point` encoder and, given an image size, the `image` encoder."""

    def __init__(self, options: ConfigDict, image_size: tuple[int, int] | None, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, channels=channels)
        if image_size:
            self.image = ImageEncoder(options, image_size)


class Classifier(nn.Module):
    """The `point` encoder, and a `classifier` from its feature to logits [B, classes]."""

    def __init__(self, options: ConfigDict, classes: int, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, projected=False, channels=channels)
        self.classifier = head(2 * options.width, options.width, options.width // 2, classes, bias=True)
