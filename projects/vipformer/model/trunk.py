"""The transformer that both encoders use: a cross-attention layer, and then self-attention layers.

B is the batch, G the tokens, N the context's length, D the width, and K the width of a low-rank context.
`options` is the config's `model` section.
"""

import functools

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.losses import full_precision
from core.nn import Block, Dropout, Linear, Mlp, SelfAttention, TransformerBlock, attend, no_autocast


class _CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.q = Linear(width, width, bias=False)
        self.kv = Linear(width, 2 * width, bias=False)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor, context: Tensor, basis: Tensor | None) -> Tensor:
        """Tokens [B, G, D] attend to `context` [B, N, D] or, with `basis` [D, K], to `context` @ basisᵀ."""
        q = self.q(x)
        dropout = self.dropout if self.training else 0.0
        if basis is not None:
            return self.proj(self._attend_in_basis(q, context, basis, dropout))
        k, v = self.kv(context).chunk(2, dim=-1)
        return self.proj(attend(q, k, v, self.heads, dropout))

    def _attend_in_basis(self, q: Tensor, context: Tensor, basis: Tensor, dropout: float) -> Tensor:
        """The same attention, without computing any keys or values.

        With z the `context` [B, N, K], a head's keys are z Aᵀ and its values z Bᵀ, for matrices [d, K]. So
        its output is softmax((q A) zᵀ / √d) z Bᵀ: the few queries are mapped to width K, and the results
        back. Since all heads then attend to the same z, they run as one head with more queries.
        """
        to_key, to_value = rearrange(self.kv.weight @ basis, "(two h d) k -> two h d k", two=2, h=self.heads)
        _, head_width, rank = to_key.shape
        rescale = (rank / head_width) ** 0.5  # `attend` divides by √K, where √d is wanted.
        q = torch.einsum("bghd,hdk->bghk", q.unflatten(2, (self.heads, -1)), rescale * to_key)
        attended = attend(q.flatten(1, 2), context, context, 1, dropout).view_as(q)
        return torch.einsum("bghk,hdk->bghd", attended, to_value).flatten(2)


def _factored_layer_norm(norm: nn.LayerNorm, inputs: Tensor, lift: Tensor) -> tuple[Tensor, Tensor]:
    """The layer norm of a linear layer's outputs [B, N, D], as two factors that are smaller than those.

    Let u = [inputs, 1], and let A be `lift` less its mean over D. Then the outputs' deviation from their mean
    is u Aᵀ, and their variance is u AᵀA uᵀ / D.

    Args:
        inputs: Those of the linear layer, [B, N, K − 2].
        lift: Its weight, with its bias as the last column, [D, K − 1].

    Returns:
        z [B, N, K] and a basis [D, K], such that z @ basisᵀ is the layer norm's output.
    """
    with no_autocast(inputs):
        centred = lift - lift.mean(0)
        u = nn.functional.pad(full_precision(inputs), (0, 1), value=1)
        covariance = centred.T @ centred / len(lift)
        variance = ((u @ covariance) * u).sum(2, keepdim=True)
        standardized = u * torch.rsqrt(variance.clamp(min=0) + norm.eps)
        z = nn.functional.pad(standardized, (0, 1), value=1)
        basis = torch.cat([norm.weight[:, None] * centred, norm.bias[:, None]], 1)
        return z, basis


class _CrossLayer(Block):
    """x += attention(norm1(x), context_norm(context)); x += mlp(norm2(x))."""

    def __init__(self, options: ConfigDict) -> None:
        super().__init__()
        width = options.width
        self.norm1 = nn.LayerNorm(width)
        self.context_norm = nn.LayerNorm(width)
        self.attn = _CrossAttention(width, options.cross_heads or options.heads, options.attention_dropout)
        self.drop1 = Dropout(options.attention_dropout)  # Upstream's rate here, unlike in self-attention.
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, options.mlp_ratio * width)
        self.drop2 = Dropout(options.dropout)

    def forward(self, x: Tensor, context: Tensor, lift: Tensor | None) -> Tensor:
        if lift is None:
            context = self.context_norm(context)
            basis = None
        else:
            context, basis = _factored_layer_norm(self.context_norm, context, lift)
        x = x + self.drop1(self.attn(self.norm1(x), context, basis))
        return x + self.drop2(self.mlp(self.norm2(x)))


class Trunk(nn.Module):
    """Tokens attend to a context once, and then to each other. Positions are added before every layer.

    With `cross_layers` = n > 1, a second cross layer runs before each of the first n − 1 self-attention
    layers, with the same weights each time.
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

    def forward(
        self, tokens: Tensor, positions: Tensor, context: Tensor, lift: Tensor | None, depth: int | None
    ) -> list[Tensor]:
        """The tokens [B, G, D] after the cross layer, and after each other layer, or the first `depth`.

        Args:
            tokens, positions: [B, G, D].
            context: [B, N, D] or, with `lift`, the narrower inputs of the linear layer that would give that.
            lift: That layer's weight, with its bias as the last column. For a long context, leaving the layer
                to the attention saves time and memory.
        """
        x = self.cross(tokens + positions, context, lift)
        states = [x]
        for index in range(depth or len(self.layers)):
            if index < self._later_crosses:
                x = self.later_cross(x + positions, context, lift)
            x = self.layers[index](x + positions)
            states.append(x)
        return states
