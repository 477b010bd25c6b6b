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

_ONE_SIXTH = 0.16667


class _Stage(NamedTuple):
    """A row of a paper's table: `repeats` blocks, of which only the first is strided.

    Attributes:
        width: The output channels.
        expansion: The depthwise convolution's channels, over the block's input channels.
    """

    width: int
    expansion: float
    kernel: int
    stride: int
    activation: Activation
    squeeze_excite: bool = False
    repeats: int = 1


class _Architecture(NamedTuple):
    """A MobileNet at a width multiplier of 1.

    Attributes:
        final_width: The channels of the 1×1 convolution after the last block. V1 has none.
        head_width: The channels of the classifier's hidden layer. Only V3 has one.
    """

    stem_width: int
    stem_activation: Activation
    stages: list[_Stage]
    final_width: int = 0
    head_width: int = 0


_V1_STAGES = [
    _Stage(64, 1, 3, 1, relu),
    _Stage(128, 1, 3, 2, relu, repeats=2),
    _Stage(256, 1, 3, 2, relu, repeats=2),
    _Stage(512, 1, 3, 2, relu, repeats=6),
    _Stage(1024, 1, 3, 2, relu, repeats=2),
]
_V2_STAGES = [
    _Stage(16, 1, 3, 1, relu6),
    _Stage(24, 6, 3, 2, relu6, repeats=2),
    _Stage(32, 6, 3, 2, relu6, repeats=3),
    _Stage(64, 6, 3, 2, relu6, repeats=4),
    _Stage(96, 6, 3, 1, relu6, repeats=3),
    _Stage(160, 6, 3, 2, relu6, repeats=3),
    _Stage(320, 6, 3, 1, relu6),
]
_V3_SMALL_STAGES = [
    _Stage(16, 1, 3, 2, relu, squeeze_excite=True),
    _Stage(24, 3, 3, 2, relu),
    _Stage(24, 88 / 24, 3, 1, relu),
    _Stage(40, 2.4, 5, 2, hardswish, squeeze_excite=True),
    _Stage(40, 6, 5, 1, hardswish, squeeze_excite=True, repeats=2),
    _Stage(48, 2.5, 5, 1, hardswish, squeeze_excite=True),
    _Stage(48, 3, 5, 1, hardswish, squeeze_excite=True),
    _Stage(96, 3, 5, 2, hardswish, squeeze_excite=True),
    _Stage(96, 6, 5, 1, hardswish, squeeze_excite=True, repeats=2),
]
_V3_LARGE_STAGES = [
    _Stage(16, 1, 3, 1, relu),
    _Stage(24, 64 / 24, 3, 2, relu),
    _Stage(24, 3, 3, 1, relu),
    _Stage(40, 1.8, 5, 2, relu, squeeze_excite=True),
    _Stage(40, 3, 5, 1, relu, squeeze_excite=True, repeats=2),
    _Stage(80, 3, 3, 2, hardswish),
    _Stage(80, 2.5, 3, 1, hardswish),
    _Stage(80, 2.3, 3, 1, hardswish, repeats=2),
    _Stage(112, 480 / 112, 3, 1, hardswish, squeeze_excite=True),
    _Stage(112, 6, 3, 1, hardswish, squeeze_excite=True),
    _Stage(160, 4.2, 5, 2, hardswish, squeeze_excite=True),
    _Stage(160, 6, 5, 1, hardswish, squeeze_excite=True, repeats=2),
]
MOBILENETS = {
    "mobilenetv1": _Architecture(32, relu, _V1_STAGES),
    "mobilenetv2": _Architecture(32, relu6, _V2_STAGES, final_width=1280),
    "mobilenetv3-small": _Architecture(16, relu, _V3_SMALL_STAGES, final_width=576, head_width=1280),
    "mobilenetv3-large": _Architecture(16, relu, _V3_LARGE_STAGES, final_width=960, head_width=1280),
}


def _nearest_multiple_of_8(width: float) -> int:
    """At least 8, and never more than a tenth below `width`."""
    rounded = max(8, int(width + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * width else rounded


class _SqueezeExcite(nn.Module):
    """Scales each channel by a hard-sigmoid gate, computed from the channels' means (Hu et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        squeezed = _nearest_multiple_of_8(width / 4)
        self.m = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * (_ONE_SIXTH * relu6(self.m(x) + 3))


class _SeparableBlock(Block):
    """A 1×1 expansion, a depthwise convolution, squeeze-and-excitation, and a 1×1 projection.

    An `inverted` residual block (V2, V3) projects linearly and has a skip connection where the shapes allow.
    """

    def __init__(self, inputs: int, outputs: int, stride: int, stage: _Stage, inverted: bool) -> None:
        super().__init__()
        hidden = int(inputs * stage.expansion)
        activation = stage.activation
        self.m = nn.Sequential()
        if hidden != inputs:
            self.m.append(ConvUnit(inputs, hidden, 1, activation=activation))
        self.m.append(ConvUnit(hidden, hidden, stage.kernel, stride, groups=hidden, activation=activation))
        if stage.squeeze_excite:
            self.m.append(_SqueezeExcite(hidden))
        self.m.append(ConvUnit(hidden, outputs, 1, activation=None if inverted else activation))
        self.skip = inverted and stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        return x + self.m(x) if self.skip else self.m(x)


class MobileNet(nn.Module):
    """Images [B, channels, H, W] → logits [B, classes].

    Args:
        name: One of `MOBILENETS`.
        multiplier: The width multiplier α. Every width w becomes ⌊α · w⌋.
    """

    def __init__(self, name: str, channels: int, classes: int, multiplier: float) -> None:
        super().__init__()
        architecture = MOBILENETS[name]
        self.inverted = architecture.final_width > 0

        def scaled(width: int) -> int:
            return max(1, int(multiplier * width))

        width = scaled(architecture.stem_width)
        self.stem = ConvUnit(channels, width, 3, 2, activation=architecture.stem_activation)
        self.layers = nn.Sequential()
        for stage in architecture.stages:
            for repeat in range(stage.repeats):
                stride = stage.stride if repeat == 0 else 1
                self.layers.append(_SeparableBlock(width, scaled(stage.width), stride, stage, self.inverted))
                width = scaled(stage.width)

        self.logits: nn.Module
        if not self.inverted:
            self.logits = nn.Linear(width, classes)
            return
        final_width = scaled(architecture.final_width)
        self.layers.append(ConvUnit(width, final_width, 1, activation=architecture.stages[-1].activation))
        if architecture.head_width:
            head_width = scaled(architecture.head_width)
            self.logits = nn.Sequential(
                nn.Conv2d(final_width, head_width, 1), nn.Hardswish(), nn.Conv2d(head_width, classes, 1)
            )
        else:
            self.logits = nn.Sequential(nn.Conv2d(final_width, classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        pooled = global_average(self.layers(self.stem(images)))
        if self.inverted:  # The head is made of 1×1 convolutions.
            pooled = pooled[:, :, None, None]
        return self.logits(pooled).flatten(1)
