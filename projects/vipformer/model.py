"""The point and image encoders, which share a design but no weights.

Tokens are [B, G, D]. An encoder gives the feature h [B, 2D]; its `projection` maps that to z [B, D].
"""

import functools
import itertools
from typing import Any

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import Block, Dropout, Mlp, SelfAttention, TransformerBlock, attend, in_slices, no_autocast
from projects.vipformer import geometry


def _layers(sequence: nn.Sequential) -> list[Any]:
    return list(sequence)


class _CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.q = nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(width, 2 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor, basis: Tensor | None) -> Tensor:
        """Attends to `context` [B, N, D] or, given a `basis` [D, K], to `context` [B, N, K] @ basisᵀ."""
        q, dropout = self.q(x), self.dropout if self.training else 0.0
        if basis is None:
            k, v = self.kv(context).chunk(2, dim=-1)
            return self.proj(attend(q, k, v, self.heads, dropout))
        # Mapping the few queries into the basis, and the results out of it, spares the keys and values.
        to_key, to_value = rearrange(self.kv.weight @ basis, "(two h d) k -> two h d k", two=2, h=self.heads)
        rescale = (to_key.shape[2] / to_key.shape[1]) ** 0.5
        q = torch.einsum("bghd,hdk->bghk", q.unflatten(2, (self.heads, -1)), rescale * to_key)
        mixed = attend(q.flatten(1, 2), context, context, 1, dropout).view_as(q)
        return self.proj(torch.einsum("bghk,hdk->bghd", mixed, to_value).flatten(2))


def _normalized_factors(norm: nn.LayerNorm, inputs: Tensor, lift: Tensor) -> tuple[Tensor, Tensor]:
    """z [B, N, K + 2] and F [D, K + 2] with z Fᵀ = norm([inputs, 1] liftᵀ), which is then never formed.

    With A the centred `lift` [D, K + 1] and u = [inputs, 1], the variance over D is uᵀ AᵀA u / D.
    """
    with no_autocast(inputs):
        centred, u = lift - lift.mean(0), nn.functional.pad(full_precision(inputs), (0, 1), value=1)
        variance = ((u @ (centred.T @ centred / len(lift))) * u).sum(2, keepdim=True)
        z = nn.functional.pad(u * torch.rsqrt(variance.clamp(min=0) + norm.eps), (0, 1), value=1)
        return z, torch.cat([norm.weight[:, None] * centred, norm.bias[:, None]], 1)


class _CrossLayer(Block):
    def __init__(self, options: ConfigDict) -> None:
        super().__init__()
        width = options.width
        self.norm1, self.context_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = _CrossAttention(width, options.cross_heads or options.heads, options.attention_dropout)
        self.drop1 = Dropout(options.attention_dropout)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, options.mlp_ratio * width)
        self.drop2 = Dropout(options.dropout)

    def forward(self, x: Tensor, context: Tensor, lift: Tensor | None) -> Tensor:
        norm = self.context_norm
        context, basis = (norm(context), None) if lift is None else _normalized_factors(norm, context, lift)
        x = x + self.drop1(self.attn(self.norm1(x), context, basis))
        return x + self.drop2(self.mlp(self.norm2(x)))


class Trunk(nn.Module):
    """One cross-attention layer and some self-attention layers, then [max; mean] over the tokens.

    With n > 1 `cross_layers`, one more cross layer runs before each of the first n − 1 of the others.
    """

    def __init__(self, options: ConfigDict) -> None:
        super().__init__()
        self.cross = _CrossLayer(options)
        self.layers = nn.ModuleList(
            TransformerBlock(
                options.width,
                options.heads,
                mlp_ratio=options.mlp_ratio,
                dropout=options.dropout,
                hidden_dropout=0.0,
                attention_dropout=options.attention_dropout,
                drop_path=options.drop_path * depth / max(1, options.layers - 1),
                attention=functools.partial(SelfAttention, bias=False),
            )
            for depth in range(options.layers)
        )
        self._later_crosses = options.cross_layers - 1
        if self._later_crosses:
            self.later_cross = _CrossLayer(options)

    def at_each_depth(
        self, tokens: Tensor, positions: Tensor, context: Tensor, lift: Tensor | None, depth: int
    ) -> list[Tensor]:
        """The tokens after the first cross layer, and after each of the first `depth` other layers."""
        outputs = [self.cross(tokens + positions, context, lift)]
        for number, layer in enumerate(list(self.layers)[:depth]):
            x = outputs[-1]
            if number < self._later_crosses:
                x = self.later_cross(x + positions, context, lift)
            outputs.append(layer(x + positions))
        return outputs

    def forward(
        self, tokens: Tensor, positions: Tensor, context: Tensor, lift: Tensor | None = None
    ) -> Tensor:
        """With `lift`, the context is given before its last linear layer, whose [weight, bias] that is."""
        x = self.at_each_depth(tokens, positions, context, lift, len(self.layers))[-1]
        return torch.cat([x.amax(1), x.mean(1)], 1)


def head(*widths: int, bias: bool) -> nn.Sequential:
    """Batch norm, ReLU and a linear layer, from each width to the next."""
    steps = (
        (nn.BatchNorm1d(a), nn.ReLU(), nn.Linear(a, b, bias=bias)) for a, b in itertools.pairwise(widths)
    )
    return nn.Sequential(*(layer for step in steps for layer in step))


class _PatchEmbedding(Block):
    """A two-stage PointNet from patches [B, G, K, 3] to tokens."""

    def __init__(self, hidden: int, width: int, channels: int = 3) -> None:
        super().__init__()
        self.first = nn.Sequential(
            nn.Linear(channels, hidden // 2),
            nn.BatchNorm1d(hidden // 2),
            nn.ReLU(inplace=True),
            nn.Linear(hidden // 2, hidden),
        )
        self.join = nn.Linear(2 * hidden, 2 * hidden)
        self.second = nn.Sequential(nn.BatchNorm1d(2 * hidden), nn.ReLU(), nn.Linear(2 * hidden, width))

    def forward(self, patches: Tensor) -> Tensor:
        groups, size = patches.shape[1:3]
        linear, norm, relu, widen = _layers(self.first)
        narrow = relu(norm(linear(patches.flatten(0, 2)))).unflatten(0, (-1, size))
        # `join` acts on [the patch's maximum; a point]. Its first half is the same for the whole patch,
        # and its second merges with the linear layer before it.
        for_patch, for_point = self.join.weight.chunk(2, dim=1)
        shared = widen(narrow).max(1).values @ for_patch.T + (for_point @ widen.bias + self.join.bias)
        joined = (narrow @ (for_point @ widen.weight).T).add_(shared[:, None])
        norm, relu, last = _layers(self.second)
        joined = norm(joined.flatten(0, 1)).view_as(joined)
        tokens = in_slices(lambda x: last(relu(x)).max(1).values, joined, values_each=size * last.in_features)
        return tokens.unflatten(0, (-1, groups))


class PointEncoder(nn.Module):
    """Encodes clouds [B, N, channels]. Patch tokens attend to every point, then to each other."""

    def __init__(self, options: ConfigDict, projected: bool = True, channels: int = 3) -> None:
        super().__init__()
        width = options.width
        self.grouping = (options.groups, options.group_size, options.centring)
        self.patches = _PatchEmbedding(options.patch_width, width, channels)
        self.positions = nn.Sequential(nn.Linear(3, 128), nn.GELU(), nn.Linear(128, width))
        self.context = nn.Sequential(
            nn.Linear(channels, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, width)
        )
        self.trunk = Trunk(options)
        if projected:
            self.projection = head(2 * width, width, width, bias=False)

    def forward(self, points: Tensor, start: Tensor | None = None) -> Tensor:
        """`start` [B] is where farthest-point sampling begins; by default at point 0."""
        return self.trunk(*self._embed(points, start)[1:])

    def at_each_depth(self, points: Tensor, start: Tensor | None, depth: int) -> tuple[Tensor, list[Tensor]]:
        """The patches' centres [B, G, 3], and `Trunk.at_each_depth`."""
        centres, tokens, positions, context, lift = self._embed(points, start)
        return centres, self.trunk.at_each_depth(tokens, positions, context, lift, depth)

    def _embed(self, points: Tensor, start: Tensor | None) -> tuple[Tensor, ...]:
        centres, patches = geometry.group(points, *self.grouping, start)
        first, norm, relu, last = _layers(self.context)
        context, lift = relu(norm(first(points))), torch.column_stack([last.weight, last.bias])
        return centres, self.patches(patches), self.positions(centres), context, lift


class ImageEncoder(nn.Module):
    """Encodes normalised images [B, 3, H, W] of one size."""

    def __init__(self, options: ConfigDict, size: tuple[int, int]) -> None:
        super().__init__()
        width, self.side = options.width, options.image_patch
        self.patches = nn.Linear(3 * self.side**2, width)
        self.positions = nn.Parameter(
            nn.init.normal_(torch.empty(1, size[0] * size[1] // self.side**2, width))
        )
        self.trunk = Trunk(options)
        self.projection = head(2 * width, width, width, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(
            rearrange(images, "b c (y p) (x q) -> b (y x) (p q c)", p=self.side, q=self.side)
        )
        return self.trunk(tokens, self.positions, tokens)


class Pretrainer(nn.Module):
    """The `point` encoder and, given an image size, the `image` encoder."""

    def __init__(self, options: ConfigDict, image_size: tuple[int, int] | None, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, channels=channels)
        if image_size:
            self.image = ImageEncoder(options, image_size)


class Classifier(nn.Module):
    """The `point` encoder, and a `classifier` from its feature to logits."""

    def __init__(self, options: ConfigDict, classes: int, channels: int = 3) -> None:
        super().__init__()
        self.point = PointEncoder(options, projected=False, channels=channels)
        self.classifier = head(2 * options.width, options.width, options.width // 2, classes, bias=True)
