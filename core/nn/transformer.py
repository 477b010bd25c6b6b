"""The pre-norm transformer block. Tokens are [B, N, D]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from core import tree
from core.nn.layers import Block, Dropout, DropPath, in_slices, keep_mask


class _MaskedProduct(torch.autograd.Function):
    """(shares · mask) @ values, without storing the first factor."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(shares, mask, values)
        return (shares * mask) @ values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        shares, mask, values = ctx.saved_tensors
        mask = mask.to(shares.dtype)
        return (gradient @ values.mT).mul_(mask), None, (shares * mask).mT @ gradient


def _attend_with_dropout(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
    shares = ((q * q.shape[3] ** -0.5) @ k.mT).softmax(3)
    return _MaskedProduct.apply(shares, keep_mask(shares, rate), v.to(shares.dtype)) / (1 - rate)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, dropout: float = 0.0, scale: float = 0.0) -> Tensor:
    """Multi-head attention (Vaswani et al., 2017): softmax(scale · q kᵀ) v for each head, as [B, N, D].

    Args:
        q: Queries [B, N, D]. Each head takes d = D / heads consecutive channels.
        k, v: Keys and values [B, M, D].
        dropout: The rate at which attention weights are dropped.
        scale: 0 stands for 1 / √d.
    """
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (q, k, v))
    if scale:
        q = q * (scale * q.shape[3] ** 0.5)
    if dropout and tree.on_host(q):  # The CPU's fused kernel has no dropout, and its fallback is slow.
        dropping = functools.partial(_attend_with_dropout, rate=dropout)
        mixed = in_slices(dropping, q, k, v, values_each=heads * q.shape[2] * k.shape[2])
    else:
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    return rearrange(mixed, "b h n d -> b n (h d)")


class SelfAttention(nn.Module):
    """`attend` of tokens [B, N, D] to each other, then a projection. `bias` is that of q, k and v."""

    def __init__(
        self, width: int, heads: int, dropout: float = 0.0, *, bias: bool = True, scale: float = 0.0
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.scale = heads, dropout, scale
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return self.proj(attend(q, k, v, self.heads, self.dropout if self.training else 0.0, self.scale))


class Mlp(nn.Module):
    """fc2(dropout(GELU(fc1(x))))."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.dropout = Dropout(dropout)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(nn.functional.gelu(self.fc1(x))))


class TransformerBlock(Block):
    """x += attention(norm1(x)); x += mlp(norm2(x)), with dropout and drop-path on both branches.

    `dropout` applies inside the MLP too, unless `hidden_dropout` is given.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        mlp_ratio: int = 4,
        dropout: float = 0.0,
        hidden_dropout: float | None = None,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        attention: Callable[[int, int, float], nn.Module] = SelfAttention,
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention(width, heads, attention_dropout)
        self.drop1 = nn.Sequential(Dropout(dropout), DropPath(drop_path))
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, mlp_ratio * width, dropout if hidden_dropout is None else hidden_dropout)
        self.drop2 = nn.Sequential(Dropout(dropout), DropPath(drop_path))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop1(self.attn(self.norm1(x)))
        return x + self.drop2(self.mlp(self.norm2(x)))
