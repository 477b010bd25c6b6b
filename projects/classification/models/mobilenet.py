"""MobileNet V1 (Howard et al., 2017), V2 (Sandler et al., 2018) and V3 (Howard et al., 2019).

V3 is upstream's, whose checkpoints need these departures from the paper: expansion ratios that make
each widening block narrower, a ReLU stem, a head of 1280 in both sizes, and 0.16667 for 1/6.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import hardswish, relu, relu6

from core.nn import Block, ConvUnit, global_average

Activation = Callable[[Tensor], Tensor]


class _Row(NamedTuple):
    width: int
    expansion: float
    kernel: int
    stride: int
    activation: Activation
    excite: bool


def _rows(activation: Activation, excite: bool, *rows: tuple[int, float, int, int]) -> list[_Row]:
    return [_Row(*row, activation, excite) for row in rows]


class _Layout(NamedTuple):
    stem: int
    stem_activation: Activation
    rows: list[_Row]
    final: int = 0
    hidden: int = 0


# fmt: off
_V1 = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
_V2 = [
    (16, 1, 1, 1), (24, 6, 2, 2), (32, 6, 2, 3), (64, 6, 2, 4), (96, 6, 1, 3), (160, 6, 2, 3), (320, 6, 1, 1),
]
MOBILENETS = {
    "mobilenetv1": _Layout(32, relu, [_Row(width, 1, 3, stride, relu, False) for width, stride in _V1]),
    "mobilenetv2": _Layout(32, relu6, final=1280, rows=[
        _Row(width, expansion, 3, 1 if repeat else stride, relu6, False)
        for width, expansion, stride, repeats in _V2
        for repeat in range(repeats)
    ]),
    "mobilenetv3-small": _Layout(16, relu, final=576, hidden=1280, rows=[
        *_rows(relu, True, (16, 1, 3, 2)),
        *_rows(relu, False, (24, 3, 3, 2), (24, 88 / 24, 3, 1)),
        *_rows(hardswish, True, (40, 2.4, 5, 2), (40, 6, 5, 1), (40, 6, 5, 1), (48, 2.5, 5, 1)),
        *_rows(hardswish, True, (48, 3, 5, 1), (96, 3, 5, 2), (96, 6, 5, 1), (96, 6, 5, 1)),
    ]),
    "mobilenetv3-large": _Layout(16, relu, final=960, hidden=1280, rows=[
        *_rows(relu, False, (16, 1, 3, 1), (24, 64 / 24, 3, 2), (24, 3, 3, 1)),
        *_rows(relu, True, (40, 1.8, 5, 2), (40, 3, 5, 1), (40, 3, 5, 1)),
        *_rows(hardswish, False, (80, 3, 3, 2), (80, 2.5, 3, 1), (80, 2.3, 3, 1), (80, 2.3, 3, 1)),
        *_rows(hardswish, True, (112, 480 / 112, 3, 1), (112, 6, 3, 1)),
        *_rows(hardswish, True, (160, 4.2, 5, 2), (160, 6, 5, 1), (160, 6, 5, 1)),
    ]),
}
# fmt: on


class _SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        squeezed = max(8, int(width / 4 + 4) // 8 * 8)
        squeezed += 8 * (squeezed < 0.9 * width / 4)
        self.m = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * (0.16667 * relu6(self.m(x) + 3))


class _Separable(Block):
    """Expand, filter each channel, excite, project. V1's blocks end in an activation and have no skip."""

    def __init__(self, inputs: int, outputs: int, row: _Row, inverted: bool) -> None:
        super().__init__()
        hidden = int(inputs * row.expansion)
        self.m = nn.Sequential()
        if hidden != inputs:
            self.m.append(ConvUnit(inputs, hidden, 1, activation=row.activation))
        self.m.append(
            ConvUnit(hidden, hidden, row.kernel, row.stride, groups=hidden, activation=row.activation)
        )
        if row.excite:
            self.m.append(_SqueezeExcite(hidden))
        self.m.append(ConvUnit(hidden, outputs, 1, activation=None if inverted else row.activation))
        self.skip = inverted and row.stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.m(x) if self.skip else self.m(x)


class MobileNet(nn.Module):
    """One of `MOBILENETS`, with every width w cut to ⌊multiplier · w⌋."""

    def __init__(self, name: str, channels: int, classes: int, multiplier: float) -> None:
        super().__init__()
        layout = MOBILENETS[name]
        self.inverted = layout.final > 0

        def scaled(width: int) -> int:
            return max(1, int(multiplier * width))

        width = scaled(layout.stem)
        self.stem = ConvUnit(channels, width, 3, 2, activation=layout.stem_activation)
        self.layers = nn.Sequential()
        for row in layout.rows:
            self.layers.append(_Separable(width, width := scaled(row.width), row, self.inverted))
        self.logits: nn.Module
        if not self.inverted:
            self.logits = nn.Linear(width, classes)
            return
        self.layers.append(
            ConvUnit(width, width := scaled(layout.final), 1, activation=layout.rows[-1].activation)
        )
        hidden = (
            [nn.Conv2d(width, width := scaled(layout.hidden), 1), nn.Hardswish()] if layout.hidden else []
        )
        self.logits = nn.Sequential(*hidden, nn.Conv2d(width, classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        pooled = global_average(self.layers(self.stem(images)))
        return self.logits(pooled[:, :, None, None] if self.inverted else pooled).flatten(1)
