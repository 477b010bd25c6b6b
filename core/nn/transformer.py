"""The pre-norm transformer block. Tokens are [B, N, D]."""

from collections.abc import Callable

from einops import rearrange
from torch import Tensor, nn

from core.nn.layers import Block, DropPath

__all__ = ["Mlp", "SelfAttention", "TransformerBlock"]


class SelfAttention(nn.Module):
    """Multi-head softmax(q kᵀ / √d) v on torch's fused kernel, then a projection."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads).unbind()
        dropout = self.dropout if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
        return self.proj(rearrange(mixed, "b h n d -> b n (h d)"))


class Mlp(nn.Module):
    """fc2(dropout(GELU(fc1(x))))."""

    def __init__(self, width: int, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.dropout = nn.Dropout(dropout)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.dropout(nn.functional.gelu(self.fc1(x))))


class TransformerBlock(Block):
    """x += attention(norm1(x)); x += mlp(norm2(x)), with dropout and drop-path on both branches."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        mlp_ratio: int = 4,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        attention: Callable[[int, int, float], nn.Module] = SelfAttention,
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention(width, heads, attention_dropout)
        self.drop1 = nn.Sequential(nn.Dropout(dropout), DropPath(drop_path))
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, mlp_ratio * width, dropout)
        self.drop2 = nn.Sequential(nn.Dropout(dropout), DropPath(drop_path))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop1(self.attn(self.norm1(x)))
        return x + self.drop2(self.mlp(self.norm2(x)))
