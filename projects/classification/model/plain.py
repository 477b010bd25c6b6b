"""Models without skip connections: an MLP, a compact convnet, and VGG (Simonyan and Zisserman, 2015)."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from core.nn import Block, ConvUnit, Linear, global_average

VGGS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
"""The number of convolutions in each stage."""

_VGG_WIDTHS = (64, 128, 256, 512, 512)
_CONVNET_STRIDE = 4
_CONVNET_GRID = 4


def _two_layers(inputs: int, hidden: int, classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), Linear(hidden, classes))


class _Stage(nn.Sequential, Block):
    """3×3 convolutions with batch norm and ReLU, and perhaps a pooling layer."""


def _stages(channels: int, widths: Sequence[int], depths: Sequence[int]) -> nn.Sequential:
    """Stages with 2×2 max-pooling between them."""
    stages = nn.Sequential()
    for width, depth in zip(widths, depths, strict=True):
        stage = _Stage()
        for _ in range(depth):
            stage.append(ConvUnit(channels, width, 3))
            channels = width
        stages.append(stage)
    for index in range(len(stages) - 1):
        stages[index].add_module("pool", nn.MaxPool2d(2))
    return stages


class Mlp(nn.Module):
    """Images of `inputs` values each → one hidden layer → logits [B, classes]."""

    def __init__(self, inputs: int, hidden: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.logits = _two_layers(inputs, hidden, classes, dropout)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images.flatten(1))


class ConvNet(nn.Module):
    """Images [B, channels, size, size] → logits [B, classes], with a network small enough for a CPU.

    Five 3×3 convolutions of widths 32, 64 and 128, times `multiplier`, are pooled to a 4×4 grid under a
    hidden layer. The grid keeps where things are, so centred objects take fewer epochs than under a mean.
    """

    def __init__(self, channels: int, size: int, classes: int, multiplier: float, dropout: float) -> None:
        super().__init__()
        widths = [max(1, int(multiplier * width)) for width in (32, 64, 128)]
        hidden = max(1, int(multiplier * 256))
        map_side = size // _CONVNET_STRIDE
        cell_side = math.ceil(map_side / _CONVNET_GRID)
        grid_side = math.ceil(map_side / cell_side)
        self.layers = _stages(channels, widths, depths=(1, 2, 2))
        self.hidden = nn.Sequential(
            nn.MaxPool2d(cell_side, ceil_mode=True),
            nn.Flatten(),
            Linear(widths[-1] * grid_side**2, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.logits = Linear(hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.hidden(self.layers(images)))


class Vgg(nn.Module):
    """Images [B, channels, H, W] → logits [B, classes]: VGG with batch norm and global average pooling."""

    def __init__(self, name: str, channels: int, hidden: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.layers = _stages(channels, _VGG_WIDTHS, VGGS[name])
        self.logits = _two_layers(_VGG_WIDTHS[-1], hidden, classes, dropout)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(global_average(self.layers(images)))
