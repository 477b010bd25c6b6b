"""IResNet, the backbone of ArcFace (Deng et al., 2019), under InsightFace's tensor names."""

import math

from torch import Tensor, nn

from core.losses import full_precision
from core.nn import Block, channels_last, no_autocast

IRESNETS = {
    "small": (16, (1, 1, 1, 1)),
    "r18": (64, (2, 2, 2, 2)),
    "r34": (64, (3, 4, 6, 3)),
    "r50": (64, (3, 4, 14, 3)),
    "r100": (64, (3, 13, 30, 3)),
    "r200": (64, (6, 26, 60, 6)),
}
"""The first stage's width, which each later stage doubles, and the four stages' numbers of blocks."""
_TOTAL_STRIDE = 16


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.normal_(conv.weight, std=0.1)
    return conv


class _Residual(Block):
    """BN, convolution, BN, PReLU, convolution, BN; plus the shortcut, with no activation after the sum."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.prelu = nn.PReLU(outputs)
        self.conv2 = _conv(outputs, outputs, 3, stride)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(self.bn1(x))
        branch = self.prelu(self.bn2(branch))
        branch = self.bn3(self.conv2(branch))
        return branch + self.downsample(x)


def _stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
    blocks = [_Residual(inputs, outputs, stride=2)]
    blocks += [_Residual(outputs, outputs, stride=1) for _ in range(depth - 1)]
    return nn.Sequential(*blocks)


class IResNet(nn.Module):
    """Maps RGB faces [B, 3, S, S] in [−1, 1] to raw embeddings [B, D].

    Args:
        name: One of `IRESNETS`.
        image_size, embedding_size: S and D.
        dropout: The rate of dropout before the embedding layer.
        shrink: Averages blocks of this many pixels a side first: a cheap model for full-size crops.
    """

    def __init__(self, name: str, image_size: int, embedding_size: int, dropout: float, shrink: int) -> None:
        super().__init__()
        width, depths = IRESNETS[name]
        self.shrink = nn.AvgPool2d(shrink) if shrink > 1 else nn.Identity()
        self.conv1 = _conv(3, width, 3)
        self.bn1 = nn.BatchNorm2d(width)
        self.prelu = nn.PReLU(width)
        self.layer1 = _stage(width, width, depths[0])
        self.layer2 = _stage(width, 2 * width, depths[1])
        self.layer3 = _stage(2 * width, 4 * width, depths[2])
        self.layer4 = _stage(4 * width, 8 * width, depths[3])
        self.bn2 = nn.BatchNorm2d(8 * width)
        self.dropout = nn.Dropout(dropout)
        last_side = math.ceil(image_size // shrink / _TOTAL_STRIDE)
        self.fc = nn.Linear(8 * width * last_side**2, embedding_size)
        self.features = nn.BatchNorm1d(embedding_size)
        self.features.weight.requires_grad = False  # ArcFace keeps this scale at 1.

    def forward(self, images: Tensor) -> Tensor:
        x = channels_last(self.shrink(images))
        x = self.prelu(self.bn1(self.conv1(x)))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        x = self.bn2(x)
        with no_autocast(x):  # Mixed precision stops before the embedding layer.
            x = full_precision(self.dropout(x.flatten(1)))
            return self.features(self.fc(x))
