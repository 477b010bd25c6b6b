"""Residual networks (He et al., 2016), in their CIFAR and ImageNet forms."""

from typing import NamedTuple

from torch import Tensor, nn

from core.nn.layers import Block, ConvUnit, global_average


class _Layout(NamedTuple):
    """Each stage's output channels and number of blocks."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    bottleneck: bool = False

    @property
    def for_cifar(self) -> bool:
        return len(self.widths) == 3


RESNETS = {
    "resnet20": _Layout((16, 32, 64), (3, 3, 3)),
    "resnet32": _Layout((16, 32, 64), (5, 5, 5)),
    "resnet44": _Layout((16, 32, 64), (7, 7, 7)),
    "resnet56": _Layout((16, 32, 64), (9, 9, 9)),
    "resnet110": _Layout((16, 32, 64), (18, 18, 18)),
    "resnet18": _Layout((64, 128, 256, 512), (2, 2, 2, 2)),
    "resnet34": _Layout((64, 128, 256, 512), (3, 4, 6, 3)),
    "resnet50": _Layout((256, 512, 1024, 2048), (3, 4, 6, 3), bottleneck=True),
    "resnet101": _Layout((256, 512, 1024, 2048), (3, 4, 23, 3), bottleneck=True),
    "resnet152": _Layout((256, 512, 1024, 2048), (3, 8, 36, 3), bottleneck=True),
}


class _PaddedShortcut(nn.Module):
    """The paper's option A: keeps even rows and columns, and adds zero channels on both sides."""

    def __init__(self, extra: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, extra // 2, extra // 2)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x[:, :, ::2, ::2], self.padding)


class _Residual(Block):
    """relu(m(x) + shortcut(x)), where m is a basic or a bottleneck branch."""

    def __init__(self, inputs: int, outputs: int, stride: int, layout: _Layout) -> None:
        super().__init__()
        if layout.bottleneck:
            hidden = outputs // 4
            self.m = nn.Sequential(
                ConvUnit(inputs, hidden, 1),
                ConvUnit(hidden, hidden, 3, stride),
                ConvUnit(hidden, outputs, 1, activation=None),
            )
        else:
            self.m = nn.Sequential(
                ConvUnit(inputs, outputs, 3, stride), ConvUnit(outputs, outputs, 3, activation=None)
            )
        self.shortcut: nn.Module
        if inputs == outputs:
            self.shortcut = nn.Identity()
        elif layout.for_cifar:
            self.shortcut = _PaddedShortcut(outputs - inputs)
        else:
            self.shortcut = ConvUnit(inputs, outputs, 1, stride, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        return (self.m(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """A residual network (He et al., 2016): images [B, channels, H, W] → logits [B, classes].

    Args:
        name: One of `RESNETS`. Those of depth 20, 32, 44, 56 and 110 are the three-stage CIFAR forms.
        classes: With 0 it is a backbone: `forward` gives pooled features, and `stages` the feature maps.

    Attributes:
        widths: Each stage's output channels.
    """

    def __init__(self, name: str, channels: int = 3, classes: int = 0) -> None:
        super().__init__()
        layout = RESNETS[name]
        self.widths = layout.widths
        self.stem: nn.Module
        if layout.for_cifar:
            width = 16
            self.stem = ConvUnit(channels, 16, 3)
        else:
            width = 64
            self.stem = nn.Sequential(ConvUnit(channels, 64, 7, 2), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.ModuleList()
        for index, (outputs, depth) in enumerate(zip(layout.widths, layout.depths, strict=True)):
            stride = 1 if index == 0 else 2
            first = _Residual(width, outputs, stride, layout)
            rest = [_Residual(outputs, outputs, 1, layout) for _ in range(depth - 1)]
            self.layers.append(nn.Sequential(first, *rest))
            width = outputs
        self.logits = nn.Linear(width, classes) if classes else nn.Identity()

    def stages(self, images: Tensor) -> list[Tensor]:
        """Each stage's feature map for `images` [B, C, H, W], finest first."""
        x = self.stem(images)
        maps = []
        for stage in self.layers:
            x = stage(x)
            maps.append(x)
        return maps

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(global_average(self.stages(images)[-1]))
