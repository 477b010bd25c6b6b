"""The layers that mix a sentence vector into feature maps, and maps across scales.

They are those of MCN (Luo et al., 2020). Axes: B examples, C channels, a map of H × W cells, and a sentence
vector of length D.
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from core.nn import Block
from projects.simrec.model.backbones import LEAKY_SLOPE, leaky_unit
from projects.simrec.model.upsampling import upsample


def _projection(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, width, 1), nn.BatchNorm2d(width), nn.LeakyReLU(LEAKY_SLOPE, inplace=True)
    )


class ProductFusion(Block):
    """Multiplies a sentence vector f into every cell of a map x: LeakyReLU(BN(φᵥ(x) ⊙ φq(f))).

    Each φ is a 1×1 convolution, batch norm and LeakyReLU. φq normalises over the examples alone, so training
    needs two or more in a batch.

    Args:
        channels: The map's C.
        sentence: The vector's D.
        width: The result's channels.
    """

    def __init__(self, channels: int, sentence: int, width: int) -> None:
        super().__init__()
        self.v_proj = _projection(channels, width)
        self.q_proj = _projection(sentence, width)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor, sentence: Tensor) -> Tensor:
        """[B, width, H, W], from a map [B, C, H, W] and sentence vectors [B, D]."""
        product = self.v_proj(x) * self.q_proj(sentence[:, :, None, None])
        return nn.functional.leaky_relu_(self.norm(product), LEAKY_SLOPE)


def _two_units(first: nn.Module, inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(first, leaky_unit(inputs, width, 1), leaky_unit(width, width, 3))


class _Upsampling(nn.Sequential):
    """Bilinear doubling, a 1×1 unit and a 3×3 unit. The units are layers 1 and 2, as upstream's are."""

    def forward(self, x: Tensor) -> Tensor:
        # The 1×1 convolution commutes with the doubling, and costs a quarter as much before it.
        x = upsample(self.get_submodule("1.conv")(x), 2)
        return self[2](nn.functional.leaky_relu_(self.get_submodule("1.bn")(x), LEAKY_SLOPE))


class Neck(Block):
    """Multi-scale fusion, from the coarsest map to the finest and back. [a, b] joins channels:

        middle = [up₁(x5), x4]    fine = [up₀(middle), x3]
        coarse = [down₁([down₀(fine), middle]), x5]

    Args:
        channels: Those of x3, x4 and x5, the maps at strides 8, 16 and 32.
        width: The results' channels.
        fine: Whether the map at stride 8 is a result too.
    """

    def __init__(self, channels: Sequence[int], width: int, fine: bool) -> None:
        super().__init__()
        half = width // 2
        c3, c4, c5 = channels
        self.up = nn.ModuleList(_Upsampling(*_two_units(nn.Identity(), x, half)) for x in (half + c4, c5))
        self.down = nn.ModuleList(_two_units(nn.AvgPool2d(2), x, half) for x in (half + c3, 2 * half + c4))
        self.top_proj = leaky_unit(half + c5, width, 1)
        self.bot_proj = leaky_unit(half + c3, width, 1) if fine else None

    def forward(self, x3: Tensor, x4: Tensor, x5: Tensor) -> tuple[Tensor, ...]:
        """A map of `width` channels at stride 32 and, with `fine`, another at stride 8."""
        middle = torch.cat([self.up[1](x5), x4], 1)
        fine = torch.cat([self.up[0](middle), x3], 1)
        middle = torch.cat([self.down[0](fine), middle], 1)
        coarse = torch.cat([self.down[1](middle), x5], 1)
        if self.bot_proj is None:
            return (self.top_proj(coarse),)
        return self.top_proj(coarse), self.bot_proj(fine)


class Garan(Block):
    """Global Attentive ReAsoNing (Zhou et al., 2019, arXiv:1912.03478).

    Each head collects one vector g from the whole map, and diffuses it back to each cell p through a gate.
    With a query q from the sentence, and keys kᶜ, kᵈ and values v from 1×1 convolutions of the map x, all of
    length d:

        g = Σₚ softmaxₚ(q · kᶜₚ / √d) vₚ        oₚ = σ(q · kᵈₚ / √d) g

    The attention map A is a 1×1 convolution of all heads' o, and the output is LeakyReLU(x + BN(A)).

    The convolutions are linear, so here each is applied to one vector a head rather than to every cell. For
    example, q · (W xₚ + b) is computed as (qW) · xₚ + q · b.

    Args:
        sentence: The sentence vector's D.
        width: The map's C.
        heads: Their number. Each has d = C / heads.
        dropout: The rate on the softmax probabilities and on the gates.
        transposed: Exchanges the rows and columns of o, which upstream's weights expect.
    """

    def __init__(self, sentence: int, width: int, heads: int, dropout: float, transposed: bool) -> None:
        super().__init__()
        self.heads = heads
        self.transposed = transposed
        self.dropout = nn.Dropout(dropout)
        self.w_qs = nn.Linear(sentence, width)
        self.w_kc = nn.Conv2d(width, width, 1)
        self.w_kd = nn.Conv2d(width, width, 1)
        self.w_vs = nn.Conv2d(width, width, 1)
        self.w_o = nn.Conv2d(width, width, 1)
        self.norm = nn.BatchNorm2d(width)

    def _by_head(self, layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
        """A 1×1 convolution's weight as [heads, d, C], and its bias as [heads, d]."""
        assert layer.bias is not None
        weight = layer.weight.flatten(1).unflatten(0, (self.heads, -1))
        return weight, layer.bias.view(self.heads, -1)

    def _scores(self, query: Tensor, key_layer: nn.Conv2d, cells: Tensor) -> Tensor:
        """q · kₚ / √d as [B, heads, H · W], from queries [B, heads, d] and cells [B, H · W, C]."""
        weight, bias = self._by_head(key_layer)
        from_weight = torch.einsum("bhd,hdc->bhc", query, weight) @ cells.mT
        from_bias = (query * bias).sum(2, keepdim=True)
        return (from_weight + from_bias) * query.shape[2] ** -0.5

    def forward(self, x: Tensor, sentence: Tensor) -> tuple[Tensor, Tensor]:
        """The output and A, both [B, C, H, W], from a map [B, C, H, W] and sentence vectors [B, D]."""
        rows, columns = x.shape[2:]
        cells = rearrange(x, "b c y x -> b (y x) c")
        query = self.w_qs(sentence).unflatten(1, (self.heads, -1))
        probabilities = self.dropout(self._scores(query, self.w_kc, cells).softmax(2))
        gates = self.dropout(self._scores(query, self.w_kd, cells).sigmoid())

        # After dropout the probabilities no longer sum to 1, so the bias is scaled by their sum.
        value_weight, value_bias = self._by_head(self.w_vs)
        collected = torch.einsum("bhc,hdc->bhd", probabilities @ cells, value_weight)
        collected = collected + probabilities.sum(2, keepdim=True) * value_bias

        if self.transposed:
            gates = rearrange(gates, "b h (y x) -> b h (x y)", y=rows)
        output_weight = self.w_o.weight.flatten(1).unflatten(1, (self.heads, -1))
        projected = torch.einsum("bhd,chd->bhc", collected, output_weight)
        attention = rearrange(gates.mT @ projected + self.w_o.bias, "b (y x) c -> b c y x", x=columns)
        return nn.functional.leaky_relu(x + self.norm(attention), LEAKY_SLOPE), attention
