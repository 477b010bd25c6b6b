"""The encoder, the networks that predict from it in pretraining, and the two classification heads.

Clips are [N, M, T, V, 3]: samples, bodies, frames, joints, xyz. Each body is a sequence of its own, so there
are S = N · M of them, and tokens form a grid [S, T', V', D] with one for each patch of frames × joints.
"""

import functools
from collections.abc import Callable

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.nn import Dropout, SelfAttention, TransformerBlock, attend

MODES = ("coupling", "parallel")


def to_patches(clips: Tensor, frames: int, joints: int) -> Tensor:
    """[S, T', V', frames · joints · 3], with xyz fastest."""
    return rearrange(clips, "n m (t p) (v q) c -> (n m) t v (p q c)", p=frames, q=joints)


def at_times(grid: Tensor, times: Tensor) -> Tensor:
    """[S, K, V', ·]: each joint's entries of a grid at its own `times` [S, K, V']."""
    return grid.gather(1, times[..., None].expand(-1, -1, -1, grid.shape[3]))


class ParallelAttention(SelfAttention):
    """Attends across joints and across time with the same q, k and v, and mixes the two by a learned gate."""

    def __init__(
        self, width: int, heads: int, dropout: float, joints: int, *, bias: bool = True, scale: float = 0.0
    ) -> None:
        super().__init__(width, heads, dropout, bias=bias, scale=scale)
        self.joints = joints
        self.gate = nn.Linear(2 * width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.joints))

        def along_rows(grid: Tensor) -> Tensor:
            q, k, v = grid.flatten(0, 1).chunk(3, dim=-1)
            mixed = attend(q, k, v, self.heads, self.dropout if self.training else 0.0, self.scale)
            return mixed.unflatten(0, (-1, grid.shape[1]))

        spatial, temporal = along_rows(qkv), along_rows(qkv.transpose(1, 2)).transpose(1, 2)
        gate = self.gate(torch.cat([spatial.mean(2), temporal.mean(2)], 2))[:, :, None]
        # A softmax over each channel's two logits is the sigmoid of their difference.
        mixed = temporal + (gate[..., 0::2] - gate[..., 1::2]).sigmoid() * (spatial - temporal)
        return self.proj(mixed.flatten(1, 2))


def _table(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(shape), std=0.02))


class _Places(nn.Module):
    def __init__(self, grid: tuple[int, int], width: int) -> None:
        super().__init__()
        self.time, self.joint = _table(1, grid[0], 1, width), _table(1, 1, grid[1], width)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + (self.time + self.joint)


class _Transformer(nn.Module):
    def __init__(
        self,
        options: ConfigDict,
        grid: tuple[int, int],
        depth: int,
        attention: Callable[..., nn.Module] = SelfAttention,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        block = functools.partial(
            TransformerBlock,
            options.width,
            options.heads,
            mlp_ratio=options.mlp_ratio,
            dropout=options.dropout,
            attention_dropout=options.attention_dropout,
            attention=functools.partial(attention, bias=options.qkv_bias, scale=options.qk_scale),
        )
        self.places = _Places(grid, options.width)
        self.blocks = nn.Sequential(
            *(block(drop_path=drop_path * i / max(1, depth - 1)) for i in range(depth))
        )
        self.norm = nn.LayerNorm(options.width)

    def _initialize(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def _transform(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(tokens.flatten(1, 2))).unflatten(1, tokens.shape[1:3])


class Encoder(_Transformer):
    """Clips → a grid of features or, given the `visible` times [S, K, V'], those of these tokens alone."""

    def __init__(self, options: ConfigDict, grid: tuple[int, int], drop_path: float) -> None:
        parallel = functools.partial(ParallelAttention, joints=grid[1])
        super().__init__(
            options, grid, options.depth, parallel if options.mode == "parallel" else SelfAttention, drop_path
        )
        self.patch = (options.patch_frames, options.patch_joints)
        self.embed = nn.Conv2d(3, options.width, self.patch, self.patch)
        self._initialize()

    def forward(self, clips: Tensor, visible: Tensor | None = None) -> Tensor:
        # The convolution as a matrix product, which gives tokens with channels last.
        matrix = rearrange(self.embed.weight, "d c p q -> d (p q c)")
        tokens = self.places(nn.functional.linear(to_patches(clips, *self.patch), matrix, self.embed.bias))
        return self._transform(tokens if visible is None else at_times(tokens, visible))


class Predictor(_Transformer):
    """A full grid of features → `outputs` values for each token, with attention over all of them."""

    def __init__(self, options: ConfigDict, grid: tuple[int, int], depth: int, outputs: int) -> None:
        super().__init__(options, grid, depth)
        self.embed, self.pred = nn.Linear(options.width, options.width), nn.Linear(options.width, outputs)
        self._initialize()

    def forward(self, features: Tensor) -> Tensor:
        return self.pred(self._transform(self.places(self.embed(features))))


class Pretrainer(nn.Module):
    """The student `encoder`, a `predictor` of the teacher's features, and a `decoder` of motion."""

    def __init__(self, options: ConfigDict, grid: tuple[int, int]) -> None:
        super().__init__()
        self.encoder = Encoder(options, grid, options.drop_path)
        self.mask_token = _table(1, 1, options.width)
        self.predictor = Predictor(options, grid, options.predictor_depth, options.width)
        self.decoder = Predictor(
            options, grid, options.decoder_depth, 3 * options.patch_frames * options.patch_joints
        )
        self.grid = grid

    def forward(self, clips: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted features and motion of every token."""
        seen = self.encoder(clips, visible)
        blank = self.mask_token.to(seen.dtype).expand(seen.shape[0], *self.grid, -1)
        filled = blank.scatter(1, visible[..., None].expand_as(seen), seen)
        return self.predictor(filled), self.decoder(filled)


class _FinetuneHead(nn.Module):
    def __init__(self, options: ConfigDict, joints: int, classes: int) -> None:
        super().__init__()
        self.dropout = Dropout(options.head_dropout)
        self.fc1 = nn.Linear(joints * options.width, options.head_width)
        self.bn = nn.BatchNorm1d(options.head_width)
        self.fc2 = nn.Linear(options.head_width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc2(self.bn(self.fc1(self.dropout(features).mean((1, 2)).flatten(1))).relu())


class _ProbeHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(width, eps=1e-6, affine=False)
        self.fc = nn.Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc(self.bn(features.mean((1, 2, 3))))


class Classifier(nn.Module):
    """Clips → logits [N, classes]. A probe's encoder stays in evaluation mode."""

    def __init__(self, options: ConfigDict, grid: tuple[int, int], classes: int, *, probe: bool) -> None:
        super().__init__()
        self.encoder = Encoder(options, grid, 0.0 if probe else options.drop_path)
        self.head = _ProbeHead(options.width, classes) if probe else _FinetuneHead(options, grid[1], classes)
        for layer in self.head.children():
            if options.head_init and isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=options.head_init)
        self._is_probe = probe

    def train(self, mode: bool = True) -> "Classifier":
        super().train(mode)
        self.encoder.train(mode and not self._is_probe)
        return self

    def forward(self, clips: Tensor) -> Tensor:
        return self.head(self.encoder(clips).unflatten(0, (-1, clips.shape[1])))
