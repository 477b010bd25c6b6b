"""Layers that mix a sentence vector [B, D] into feature maps [B, C, H, W], and maps across scales."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from core.nn import Block
from projects.simrec.models.backbones import LEAKY_SLOPE, leaky_unit
from projects.simrec.models.upsampling import Doubling


class ProductFusion(Block):
    """LeakyReLU(BN(φ(map) ⊙ φ'(sentence))), where each φ is a 1×1 convolution, batch norm and LeakyReLU."""

    def __init__(self, channels: int, sentence: int, width: int) -> None:
        super().__init__()
        self.v_proj, self.q_proj = (
            nn.Sequential(
                nn.Conv2d(inputs, width, 1), nn.BatchNorm2d(width), nn.LeakyReLU(LEAKY_SLOPE, inplace=True)
            )
            for inputs in (channels, sentence)
        )
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor, sentence: Tensor) -> Tensor:
        return nn.functional.leaky_relu_(
            self.norm(self.v_proj(x) * self.q_proj(sentence[:, :, None, None])), LEAKY_SLOPE
        )


class _Upsampling(nn.Sequential):
    """Bilinear upsampling and two units. The 1×1 convolution commutes with it, and so goes first."""

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        upsample, first, second = layers
        return second(first.activation(first.bn(upsample(first.conv(x)))))


class Neck(Block):
    """Passes maps at strides 8, 16 and 32 up and then down. Gives the coarsest and, if `fine`, the finest."""

    def __init__(self, channels: Sequence[int], width: int, fine: bool) -> None:
        super().__init__()
        half = width // 2

        def units(inputs: int) -> list[nn.Module]:
            return [leaky_unit(inputs, half, 1), leaky_unit(half, half, 3)]

        c3, c4, c5 = channels
        self.up = nn.ModuleList(_Upsampling(Doubling(), *units(inputs)) for inputs in (half + c4, c5))
        self.down = nn.ModuleList(
            nn.Sequential(nn.AvgPool2d(2), *units(inputs)) for inputs in (half + c3, 2 * half + c4)
        )
        self.top_proj = leaky_unit(half + c5, width, 1)
        self.bot_proj = leaky_unit(half + c3, width, 1) if fine else None

    def forward(self, x3: Tensor, x4: Tensor, x5: Tensor) -> tuple[Tensor, ...]:
        middle = torch.cat([self.up[1](x5), x4], 1)
        low = torch.cat([self.up[0](middle), x3], 1)
        top = self.top_proj(torch.cat([self.down[1](torch.cat([self.down[0](low), middle], 1)), x5], 1))
        return (top,) if self.bot_proj is None else (top, self.bot_proj(low))


class Garan(Block):
    """Global attentive reasoning: each head collects one vector from the map, and gates it back.

    Gives LeakyReLU(x + BN(A)), and A, which is the spread map after a 1×1 convolution.

    Args:
        transposed: Upstream's weights expect the spread map with rows and columns exchanged.
    """

    def __init__(self, sentence: int, width: int, heads: int, dropout: float, transposed: bool) -> None:
        super().__init__()
        self.heads, self.transposed, self.dropout = heads, transposed, nn.Dropout(dropout)
        self.w_qs = nn.Linear(sentence, width)
        self.w_kc, self.w_kd, self.w_vs, self.w_o = (nn.Conv2d(width, width, 1) for _ in range(4))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor, sentence: Tensor) -> tuple[Tensor, Tensor]:
        # Every map here is linear in x, so each convolution applies to one vector a head, not to each cell.
        def by_head(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
            assert layer.bias is not None
            return layer.weight.flatten(1).unflatten(0, (self.heads, -1)), layer.bias.view(self.heads, -1)

        rows, columns = x.shape[2:]
        cells, q = rearrange(x, "b c y x -> b (y x) c"), self.w_qs(sentence).unflatten(1, (self.heads, -1))

        def scores(layer: nn.Conv2d) -> Tensor:
            weight, bias = by_head(layer)
            return (
                torch.einsum("bhd,hdc->bhc", q, weight) @ cells.mT + (q * bias).sum(2, keepdim=True)
            ) * q.shape[2] ** -0.5

        shares, gates = self.dropout(scores(self.w_kc).softmax(2)), self.dropout(scores(self.w_kd).sigmoid())
        weight, bias = by_head(self.w_vs)
        collected = torch.einsum("bhc,hdc->bhd", shares @ cells, weight) + shares.sum(2, keepdim=True) * bias
        if self.transposed:
            gates = rearrange(gates, "b h (y x) -> b h (x y)", y=rows)
        outputs = torch.einsum(
            "bhd,chd->bhc", collected, self.w_o.weight.flatten(1).unflatten(1, (self.heads, -1))
        )
        spread = rearrange(gates.mT @ outputs + self.w_o.bias, "b (y x) c -> b c y x", x=columns)
        return nn.functional.leaky_relu(x + self.norm(spread), LEAKY_SLOPE), spread
