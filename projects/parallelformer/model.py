"""The encoder, the networks that predict from it in pretraining, and the two classification heads.

Axes: N clips, M bodies, T frames, V joints, D the model's width. Clips are [N, M, T, V, 3]. Each body is a
sequence of its own, so a batch has S = N · M sequences. A token is a patch of frames × joints, and a
sequence's tokens form a grid [T', V']. In pretraining the student sees K of each joint's T' time steps.

Every `options` is the config's `model` section.
"""

import functools
import math
from collections.abc import Callable

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.nn import Dropout, Linear, SelfAttention, TransformerBlock, attend

Grid = tuple[int, int]
"""(T', V'), a body's tokens along time and along joints."""
MODES = ("coupling", "parallel")
_EMBEDDING_STD = 0.02


def visible_steps(steps: int, mask_ratio: float) -> int:
    """K = ⌈T' · (1 − mask_ratio)⌉, the time steps of each joint that the student sees."""
    # Without the rounding, 30 · (1 − 0.7) is a little over 9.
    return math.ceil(round(steps * (1 - mask_ratio), 6))


def to_patches(clips: Tensor, frames: int, joints: int) -> Tensor:
    """Clips [N, M, T, V, 3] → patches [S, T', V', frames · joints · 3], with xyz varying fastest."""
    return rearrange(clips, "n m (t p) (v q) c -> (n m) t v (p q c)", p=frames, q=joints)


class ParallelAttention(SelfAttention):
    """Spatial and temporal attention side by side, mixed by a learned gate (Jiang, 2024).

    With the same q, k and v, `s` attends across the joints of a time step, and `r` across the time steps of a
    joint. For each time step and channel, (w_s, w_r) = softmax(gate(mean over joints of [s; r])). The output
    is proj(w_s · s + w_r · r).

    Args:
        joints: V'. Tokens are [S, T' · V', D], with the joints varying fastest.
    """

    def __init__(
        self, width: int, heads: int, dropout: float, joints: int, *, bias: bool = True, scale: float = 0.0
    ) -> None:
        super().__init__(width, heads, dropout, bias=bias, scale=scale)
        self.joints = joints
        self.gate = Linear(2 * width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (-1, self.joints))
        spatial = self._attend_within_rows(qkv)
        temporal = self._attend_within_rows(qkv.transpose(1, 2)).transpose(1, 2)
        logits = self.gate(torch.cat([spatial.mean(2), temporal.mean(2)], 2))[:, :, None]
        # A softmax over each channel's two logits is the sigmoid of their difference.
        spatial_weight = (logits[..., 0::2] - logits[..., 1::2]).sigmoid()
        mixed = temporal + spatial_weight * (spatial - temporal)
        return self.proj(mixed.flatten(1, 2))

    def _attend_within_rows(self, qkv: Tensor) -> Tensor:
        """[S, rows, columns, 3 · D] → [S, rows, columns, D]."""
        q, k, v = qkv.flatten(0, 1).chunk(3, dim=-1)
        dropout = self.dropout if self.training else 0.0
        attended = attend(q, k, v, self.heads, dropout, self.scale)
        return attended.unflatten(0, (-1, qkv.shape[1]))


def _embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(shape), std=_EMBEDDING_STD))


class _PositionEmbedding(nn.Module):
    """Adds a learned vector for each time step, and one for each joint, to tokens [S, T', V', D]."""

    def __init__(self, grid: Grid, width: int) -> None:
        super().__init__()
        steps, joints = grid
        self.time = _embedding(1, steps, 1, width)
        self.joint = _embedding(1, 1, joints, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + (self.time + self.joint)


class _Transformer(nn.Module):
    """What the encoder and the predictors share: position embeddings, `depth` blocks and a final layer norm.

    The rate of stochastic depth rises linearly, from 0 in the first block to `drop_path` in the last.
    """

    def __init__(
        self, options: ConfigDict, grid: Grid, depth: int, mode: str = "coupling", drop_path: float = 0.0
    ) -> None:
        super().__init__()
        attention: Callable[..., nn.Module] = SelfAttention
        if mode == "parallel":
            attention = functools.partial(ParallelAttention, joints=grid[1])
        self.places = _PositionEmbedding(grid, options.width)
        self.blocks = nn.Sequential()
        for index in range(depth):
            block = TransformerBlock(
                options.width,
                options.heads,
                mlp_ratio=options.mlp_ratio,
                dropout=options.dropout,
                attention_dropout=options.attention_dropout,
                drop_path=drop_path * index / max(1, depth - 1),
                attention=functools.partial(attention, bias=options.qkv_bias, scale=options.qk_scale),
            )
            self.blocks.append(block)
        self.norm = nn.LayerNorm(options.width)

    def _initialize_linear_layers(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def _transform(self, tokens: Tensor) -> Tensor:
        """Runs the blocks and the norm on a grid [S, T', V', D], as one sequence of T' · V' tokens."""
        return self.norm(self.blocks(tokens.flatten(1, 2))).unflatten(1, tokens.shape[1:3])


class Encoder(_Transformer):
    """The transformer that turns clips into features."""

    def __init__(self, options: ConfigDict, grid: Grid, drop_path: float) -> None:
        super().__init__(options, grid, options.depth, options.mode, drop_path)
        self.patch = (options.patch_frames, options.patch_joints)
        self.embed = nn.Conv2d(3, options.width, kernel_size=self.patch, stride=self.patch)
        self._initialize_linear_layers()

    def forward(self, clips: Tensor, visible: Tensor | None = None) -> Tensor:
        """Features [S, T', V', D]; or [S, K, V', D], from the `visible` time steps [S, K, V'] alone."""
        # The convolution is applied as a matrix product, which gives tokens with their channels last.
        matrix = rearrange(self.embed.weight, "d c p q -> d (p q c)")
        tokens = nn.functional.linear(to_patches(clips, *self.patch), matrix, self.embed.bias)
        tokens = self.places(tokens)
        if visible is not None:
            tokens = tokens.gather(1, visible[..., None].expand(-1, -1, -1, tokens.shape[3]))
        return self._transform(tokens)


class Predictor(_Transformer):
    """Features [S, T', V', D] → [S, T', V', outputs]. It attends over all tokens, in either mode."""

    def __init__(self, options: ConfigDict, grid: Grid, depth: int, outputs: int) -> None:
        super().__init__(options, grid, depth)
        self.embed = Linear(options.width, options.width)
        self.pred = Linear(options.width, outputs)
        self._initialize_linear_layers()

    def forward(self, features: Tensor) -> Tensor:
        tokens = self.places(self.embed(features))
        return self.pred(self._transform(tokens))


class Pretrainer(nn.Module):
    """The student `encoder`, a `predictor` of the teacher's features, and a `decoder` of the joints' motion.

    The teacher is not a module of its own: it is `encoder`, run with the EMA of its parameters.
    """

    def __init__(self, options: ConfigDict, grid: Grid) -> None:
        super().__init__()
        values_per_patch = 3 * options.patch_frames * options.patch_joints
        self.encoder = Encoder(options, grid, options.drop_path)
        self.mask_token = _embedding(1, 1, options.width)
        self.predictor = Predictor(options, grid, options.predictor_depth, options.width)
        self.decoder = Predictor(options, grid, options.decoder_depth, values_per_patch)
        self.grid = grid

    def forward(self, clips: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts every token from those at the `visible` time steps [S, K, V'].

        Returns:
            The teacher's features [S, T', V', D], and the motion in the layout of `to_patches`.
        """
        encoded = self.encoder(clips, visible)
        all_masked = self.mask_token.to(encoded.dtype).expand(encoded.shape[0], *self.grid, -1)
        tokens = all_masked.scatter(1, visible[..., None].expand_as(encoded), encoded)
        return self.predictor(tokens), self.decoder(tokens)


class _FinetuneHead(nn.Module):
    """Features [N, M, T', V', D] → logits: an MLP on each joint's mean over bodies and time."""

    def __init__(self, options: ConfigDict, joints: int, classes: int) -> None:
        super().__init__()
        self.dropout = Dropout(options.head_dropout)
        self.fc1 = Linear(joints * options.width, options.head_width)
        self.bn = nn.BatchNorm1d(options.head_width)
        self.fc2 = Linear(options.head_width, classes)

    def forward(self, features: Tensor) -> Tensor:
        pooled = self.dropout(features).mean((1, 2)).flatten(1)
        hidden = self.bn(self.fc1(pooled)).relu()
        return self.fc2(hidden)


class _ProbeHead(nn.Module):
    """Features [N, M, T', V', D] → logits: a linear layer on their standardised mean."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(width, eps=1e-6, affine=False)
        self.fc = Linear(width, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.fc(self.bn(features.mean((1, 2, 3))))


class Classifier(nn.Module):
    """Clips [N, M, T, V, 3] → logits [N, classes]. As in upstream, an absent body counts in the head's mean.

    Args:
        probe: Uses the linear probe's head, and keeps the encoder in evaluation mode.
    """

    def __init__(self, options: ConfigDict, grid: Grid, classes: int, *, probe: bool) -> None:
        super().__init__()
        self.encoder = Encoder(options, grid, drop_path=0.0 if probe else options.drop_path)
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
        bodies = clips.shape[1]
        return self.head(self.encoder(clips).unflatten(0, (-1, bodies)))
