"""The encoder that turns a sentence into one vector.

Axes: B sentences, L tokens, and D channels.
"""

from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.backbones import Description, TextBackbone
from core.losses import full_precision

_MASKED = -1e4
"""The attention score of padding. It is finite in float16, so that padding alone gets uniform attention."""


class _Gru(nn.Module):
    """A GRU (Cho et al., 2014) with `nn.GRU`'s equations, as a plain loop that compiles and works in `vmap`.

    r = σ(xᵣ + hᵣ), z = σ(x_z + h_z), n = tanh(xₙ + r ⊙ hₙ), and h ← (1 − z) ⊙ n + z ⊙ h.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.ih = nn.Linear(inputs, 3 * width)
        self.hh = nn.Linear(width, 3 * width)
        bound = width**-0.5
        for param in self.parameters():
            nn.init.uniform_(param, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """The state [B, L, width] after each token of x [B, L, inputs]."""
        state = x.new_zeros(x.shape[0], self.hh.in_features)
        states = []
        for token in self.ih(x).unbind(1):
            x_reset, x_update, x_new = token.chunk(3, 1)
            h_reset, h_update, h_new = self.hh(state).chunk(3, 1)
            reset = (x_reset + h_reset).sigmoid()
            candidate = (x_new + reset * h_new).tanh()
            update = (x_update + h_update).sigmoid()
            state = candidate + update * (state - candidate)
            states.append(state)
        return torch.stack(states, 1)


class _LayerNorm(nn.Module):
    """Unlike `nn.LayerNorm`, it divides by the unbiased std plus ε, as upstream's weights expect."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        std, mean = torch.std_mean(full_precision(x), -1, keepdim=True)
        return self.weight * (x - mean) / (std + 1e-6) + self.bias


def _mlp(inputs: int, hidden: int, outputs: int, dropout: float, bias: bool = True) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, outputs, bias)
    )


class _AttentionLayer(nn.Module):
    """A post-norm transformer layer (Vaswani et al., 2017). The GRU before it supplies the words' order."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.merge = nn.Linear(width, width)
        self.ffn = _mlp(width, 4 * width, width, dropout)
        self.norm1 = _LayerNorm(width)
        self.norm2 = _LayerNorm(width)

    def forward(self, x: Tensor, is_padding: Tensor) -> Tensor:
        """[B, L, D], from x [B, L, D] and booleans [B, L]."""
        q, k, v = (rearrange(f(x), "b l (h d) -> b h l d", h=self.heads) for f in (self.q, self.k, self.v))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        probabilities = scores.masked_fill(is_padding[:, None, None], _MASKED).softmax(-1)
        attended = rearrange(self.dropout(probabilities) @ v, "b h l d -> b l (h d)")
        x = self.norm1(x + self.dropout(self.merge(attended)))
        return self.norm2(x + self.dropout(self.ffn(x)))


def are_vectors_frozen(options: ConfigDict | Mapping[str, Any]) -> bool:
    """By a config's section `text`. Unless `freeze_embedding` is set, a file's word vectors are frozen."""
    is_frozen = options.get("freeze_embedding")
    return bool(options.get("vectors")) if is_frozen is None else is_frozen


class TextEncoder(nn.Module):
    """Word vectors, a GRU, self-attention, and attention pooling over the words.

    Args:
        options: The config's section `text`.
        words: The number of word vectors. Id 0 is padding.
        network: A pretrained network, whose token features and padding id take the word vectors' place.
    """

    def __init__(self, options: ConfigDict, words: int, network: Description | None) -> None:
        super().__init__()
        width = options.width
        self.embedding: nn.Module
        if network:
            self.embedding = TextBackbone(network)
            if not options.encoder_trains:
                self.embedding.requires_grad_(False)
        else:
            self.embedding = nn.Embedding(words, options.embedding_size)
            self.embedding.requires_grad_(not are_vectors_frozen(options))
        self._embedding_trains = options.encoder_trains or not network
        self._padding = network["padding"] if network else 0
        self.gru = _Gru(network["width"] if network else options.embedding_size, width)
        self.layers = nn.ModuleList(
            _AttentionLayer(width, options.heads, options.dropout) for _ in range(options.layers)
        )
        self.score = _mlp(width, width // 2, 1, options.dropout, bias=False)
        self.merge = nn.Linear(width, width)

    def train(self, mode: bool = True) -> "TextEncoder":
        super().train(mode)
        self.embedding.train(mode and self._embedding_trains)  # A frozen network has no dropout.
        return self

    def forward(self, tokens: Tensor) -> Tensor:
        """Sentence vectors [B, D], from token ids [B, L]."""
        is_padding = tokens == self._padding
        x = self.gru(self.embedding(tokens))
        for layer in self.layers:
            x = layer(x, is_padding)
        word_weights = self.score(x).masked_fill(is_padding[..., None], _MASKED).softmax(1)
        return self.merge((word_weights * x).sum(1))
