"""The pre-norm transformer block. Tokens are [B, N, D]."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from core import tree
from core.nn import products
from core.nn.layers import Block, Dropout, DropPath, in_slices, keep_mask
from core.nn.products import Linear


class _MaskedProduct(torch.autograd.Function):
    """(probabilities · mask) @ values, without storing the masked probabilities for the backward pass."""

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(probabilities, mask, values)
        return products.matmul(probabilities * mask, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        probabilities, mask, values = ctx.saved_tensors
        mask = mask.to(probabilities.dtype)
        grad_probabilities = products.matmul(gradient, values.mT).mul_(mask)
        grad_values = products.matmul((probabilities * mask).mT, gradient)
        return grad_probabilities, None, grad_values


def _attend_with_dropout(q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
    """Scaled dot-product attention on a CPU, for q [B, H, N, d] and k, v [B, H, M, d]."""
    head_width = q.shape[3]
    probabilities = products.matmul(q * head_width**-0.5, k.mT).softmax(3)
    mask = keep_mask(probabilities, rate)
    if tree.is_traced():  # A derivative of the step cannot go through a hand-written backward pass.
        return (probabilities * mask) @ v.to(probabilities.dtype) / (1 - rate)
    return _MaskedProduct.apply(probabilities, mask, v.to(probabilities.dtype)) / (1 - rate)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, dropout: float = 0.0, scale: float = 0.0) -> Tensor:
    """Multi-head attention (Vaswani et al., 2017): softmax(scale · q kᵀ) v for each head.

    It has no projections and no mask.

    Args:
        q: Queries [B, N, D].
        k, v: Keys and values [B, M, D].
        heads: Each takes d = D / heads consecutive channels.
        dropout: The rate at which softmax probabilities are dropped. Pass 0 in evaluation.
        scale: 0 stands for 1 / √d.

    Returns:
        [B, N, D]: the heads' outputs, concatenated.
    """
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (q, k, v))
    if scale:  # Both routes below divide by √d.
        q = q * (scale * q.shape[3] ** 0.5)
    # The CPU's fused kernel has no dropout, and its fallback is slow.
    if dropout and q.is_cpu and tree.has_values():
        attend_chunk = functools.partial(_attend_with_dropout, rate=dropout)
        outputs = in_slices(attend_chunk, q, k, v, values_each=heads * q.shape[2] * k.shape[2])
    elif dropout:
        outputs = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
    else:
        outputs = products.attention(q, k, v)
    return rearrange(outputs, "b h n d -> b n (h d)")


class SelfAttention(nn.Module):
    """Multi-head self-attention with its input and output projections: [B, N, width] → [B, N, width].

    Args:
        heads, dropout, scale: See `attend`.
        bias: Whether the projection to queries, keys and values has one.
    """

    def __init__(
        self, width: int, heads: int, dropout: float = 0.0, *, bias: bool = True, scale: float = 0.0
    ) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.scale = scale
        self.qkv = Linear(width, 3 * width, bias=bias)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        dropout = self.dropout if self.training else 0.0
        return self.proj(attend(q, k, v, self.heads, dropout, self.scale))


class Mlp(nn.Module):
    """A transformer's feed-forward network, fc2(dropout(GELU(fc1(x)))): [..., width] → [..., width]."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = Linear(width, hidden)
        self.dropout = Dropout(dropout)
        self.fc2 = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(nn.functional.gelu(self.fc1(x))))


class TransformerBlock(Block):
    """A pre-norm transformer block (Xiong et al., 2020): [B, N, width] → [B, N, width].

        x ← x + attention(norm1(x))
        x ← x + mlp(norm2(x))

    Args:
        mlp_ratio: The MLP's hidden width over `width`.
        dropout: On the output of both branches.
        hidden_dropout: Inside the MLP. By default it is `dropout`.
        attention_dropout: On the softmax probabilities.
        drop_path: The rate of stochastic depth, on both branches.
        attention: (width, heads, attention_dropout) → the attention layer.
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
        if hidden_dropout is None:
            hidden_dropout = dropout
        self.mlp = Mlp(width, mlp_ratio * width, hidden_dropout)
        self.drop2 = nn.Sequential(Dropout(dropout), DropPath(drop_path))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop1(self.attn(self.norm1(x)))
        return x + self.drop2(self.mlp(self.norm2(x)))
