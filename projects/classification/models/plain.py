"""Models without skip connections: an MLP, a compact convnet, and VGG (Simonyan and Zisserman, 2015)."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from core.nn import Block, ConvUnit, global_average

VGGS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}


def _two_layers(inputs: int, hidden: int, classes: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, classes)
    )


class _Stage(nn.Sequential, Block):
    """3×3 units, and perhaps a pooling layer."""


def _stages(channels: int, widths: Sequence[int], depths: Sequence[int]) -> nn.Sequential:
    """Stages with 2×2 max-pooling between them."""
    stages = nn.Sequential()
    for width, depth in zip(widths, depths, strict=True):
        stages.append(_Stage(*(ConvUnit(width if i else channels, width, 3) for i in range(depth))))
        channels = width
    for stage in list(stages)[:-1]:
        stage.add_module("pool", nn.MaxPool2d(2))
    return stages


class Mlp(nn.Module):
    """One hidden layer on the flattened pixels."""

    def __init__(self, inputs: int, hidden: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.logits = _two_layers(inputs, hidden, classes, dropout)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(images.flatten(1))


class ConvNet(nn.Module):
    """Five 3×3 units of width 32, 64 and 128, then a hidden layer over a 4×4 grid: small enough for a CPU.

    The grid keeps where things are, which makes it learn centred objects in fewer epochs than a global mean.
    """

    def __init__(self, channels: int, size: int, classes: int, multiplier: float, dropout: float) -> None:
        super().__init__()
        *widths, hidden = (max(1, int(multiplier * width)) for width in (32, 64, 128, 256))
        cell = math.ceil(size // 4 / 4)
        self.layers = _stages(channels, widths, (1, 2, 2))
        self.hidden = nn.Sequential(
            nn.MaxPool2d(cell, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(widths[-1] * math.ceil(size // 4 / cell) ** 2, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.logits = nn.Linear(hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.hidden(self.layers(images)))


class Vgg(nn.Module):
    """VGG with batch norm, average pooling and a two-layer head."""

    def __init__(self, name: str, channels: int, hidden: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.layers = _stages(channels, (64, 128, 256, 512, 512), VGGS[name])
        self.logits = _two_layers(512, hidden, classes, dropout)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(global_average(self.layers(images)))
