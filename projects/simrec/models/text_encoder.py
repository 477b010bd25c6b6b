"""Token ids [B, L], with 0 for padding → one sentence vector [B, D]."""

import torch
from einops import rearrange
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.backbones import Description, TextBackbone
from core.losses import full_precision

_MASKED = -1e4
"""Finite in float16, so that a sentence of padding alone gets uniform attention."""


class _Gru(nn.Module):
    """`nn.GRU`'s equations as a plain loop, which works under `vmap` and compiles."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.ih, self.hh = nn.Linear(inputs, 3 * width), nn.Linear(width, 3 * width)
        for param in self.parameters():
            nn.init.uniform_(param, -(width**-0.5), width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        states = [x.new_zeros(x.shape[0], self.hh.in_features)]
        for step in self.ih(x).unbind(1):
            (xr, xz, xn), (hr, hz, hn) = step.chunk(3, 1), self.hh(states[-1]).chunk(3, 1)
            candidate = (xn + (xr + hr).sigmoid() * hn).tanh()
            states.append(candidate + (xz + hz).sigmoid() * (states[-1] - candidate))
        return torch.stack(states[1:], 1)


class _Norm(nn.Module):
    """Unlike `nn.LayerNorm`, it divides by the unbiased deviation plus ε, as upstream's weights expect."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(full_precision(x), -1, keepdim=True)
        return self.weight * (x - mean) / (deviation + 1e-6) + self.bias


def _mlp(inputs: int, hidden: int, outputs: int, dropout: float, bias: bool = True) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, outputs, bias)
    )


class _Layer(nn.Module):
    """Post-norm self-attention, without positions."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.q, self.k, self.v, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.ffn = _mlp(width, 4 * width, width, dropout)
        self.norm1, self.norm2 = _Norm(width), _Norm(width)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        q, k, v = (
            rearrange(layer(x), "b l (h d) -> b h l d", h=self.heads) for layer in (self.q, self.k, self.v)
        )
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(padding[:, None, None], _MASKED)
        mixed = rearrange(self.dropout(scores.softmax(-1)) @ v, "b h l d -> b l (h d)")
        x = self.norm1(x + self.dropout(self.merge(mixed)))
        return self.norm2(x + self.dropout(self.ffn(x)))


class _FrozenBackbone(TextBackbone):
    """It takes no gradient, and stays in evaluation mode."""

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> "_FrozenBackbone":
        return super().train(False)


class TextEncoder(nn.Module):
    """Word vectors, a GRU, self-attention, and a weighted sum. Vectors from a file stay frozen.

    Given a pretrained `network`, its tokens' features take the place of the word vectors.
    """

    def __init__(self, options: ConfigDict, words: int, network: Description | None = None) -> None:
        super().__init__()
        width = options.width
        self.embedding: nn.Module
        if network:
            self.embedding = TextBackbone(network) if options.encoder_trains else _FrozenBackbone(network)
        else:
            is_frozen = (
                bool(options.vectors) if options.freeze_embedding is None else options.freeze_embedding
            )
            self.embedding = nn.Embedding(words, options.embedding_size).requires_grad_(not is_frozen)
        self._padding = network["padding"] if network else 0
        self.gru = _Gru(network["width"] if network else options.embedding_size, width)
        self.layers = nn.ModuleList(
            _Layer(width, options.heads, options.dropout) for _ in range(options.layers)
        )
        self.score = _mlp(width, width // 2, 1, options.dropout, bias=False)
        self.merge = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        x, padding = self.gru(self.embedding(tokens)), tokens == self._padding
        for layer in self.layers:
            x = layer(x, padding)
        return self.merge((self.score(x).masked_fill(padding[..., None], _MASKED).softmax(1) * x).sum(1))
