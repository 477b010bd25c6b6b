"""Visual backbones. Each maps images [B, 3, H, W] in 0 … 1 to feature maps at strides 8, 16 and 32."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from core.data.augment import normalize
from core.nn import Block, ConvUnit, ResNet, channels_last
from core.tree import Params

BACKBONES = ("cspdarknet", "darknet53", "resnet18", "resnet34", "resnet50", "resnet101")
LEAKY_SLOPE = 0.1
silu_unit = functools.partial(ConvUnit, activation=nn.functional.silu)
leaky_unit = functools.partial(
    ConvUnit, activation=functools.partial(nn.functional.leaky_relu_, negative_slope=LEAKY_SLOPE)
)


class _Residuals(Block):
    """Branches of a 1×1 and a 3×3 unit, each added to its input unless `skip` is off."""

    def __init__(
        self, unit: Callable[..., nn.Module], width: int, hidden: int, count: int, skip: bool = True
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(unit(width, hidden, 1), unit(hidden, width, 3)) for _ in range(count)
        )
        self.skip = skip

    def forward(self, x: Tensor) -> Tensor:
        for branch in self.branches:
            x = x + branch(x) if self.skip else branch(x)
        return x


class _CrossStage(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        half = width // 2
        self.cv1 = silu_unit(width, half, 1)
        self.cv2 = silu_unit(width, half, 1)
        self.cv3 = silu_unit(width, width, 1)
        self.m = _Residuals(silu_unit, half, half, count)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class _PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = silu_unit(width, width // 2, 1), silu_unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.cv1(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.cv2(torch.cat(levels, 1))


def _cspdarknet(base: int, deep: Callable[[int], int]) -> list[nn.Module]:
    stages: list[nn.Module] = [silu_unit(3, 2 * base, 6, 2)]
    for level, count in enumerate((3, 6, 9, 3), 2):
        stages += [silu_unit(base << level - 1, base << level, 3, 2), _CrossStage(base << level, deep(count))]
    return [*stages, _PyramidPooling(32 * base)]


def _darknet53(base: int, deep: Callable[[int], int]) -> list[nn.Module]:
    stages: list[nn.Module] = [leaky_unit(3, base, 3)]
    for level, count in enumerate((1, 2, 8, 8, 4), 1):
        width = base << level
        stages += [
            leaky_unit(width // 2, width, 3, 2),
            _Residuals(leaky_unit, width, width // 2, deep(count)),
        ]
    plain = _Residuals(leaky_unit, width, width // 2, deep(2), skip=False)
    return [*stages, plain, leaky_unit(width, width // 2, 1), leaky_unit(width // 2, width, 3)]


class Backbone(nn.Module):
    """One of `BACKBONES`, as a list of stages.

    Args:
        base: The darknets' widths are multiples of this; their last is 32 times it.
        depth: Scales their numbers of residual branches.
        trained_stages: How many of the last stages train; negative for all.
        frozen_statistics: The other stages' batch norm keeps its running statistics in training too.
        statistics: The pixels' mean and standard deviation. Without them, only a ResNet's input is
            normalised.
    """

    def __init__(
        self,
        name: str,
        base: int = 32,
        depth: float = 1.0,
        trained_stages: int = -1,
        frozen_statistics: bool = False,
        statistics: Sequence[Sequence[float]] = (),
    ) -> None:
        super().__init__()
        self.standardizes, self._statistics = name.startswith("resnet"), statistics
        if self.standardizes:
            resnet = ResNet(name)
            stages, self.taps, self.widths = [resnet.stem, *resnet.layers], (2, 3, 4), resnet.widths[1:]
        else:
            build, self.taps = (_cspdarknet, (4, 6, 9)) if name == "cspdarknet" else (_darknet53, (6, 8, 13))
            stages = build(base, lambda count: round(depth * count))
            self.widths = (8 * base, 16 * base, 32 * base)
        self.stages = nn.ModuleList(stages)
        frozen = max(0, len(stages) - trained_stages) if trained_stages >= 0 else 0
        self.stages[:frozen].requires_grad_(False)
        self._settled = frozen if frozen_statistics else 0

    @staticmethod
    def from_resnet(tensors: Params) -> Params:
        """A `core.nn.ResNet`'s tensors under a model's names, without its classifier."""

        def stage(match: re.Match[str]) -> str:
            return f"backbone.stages.{int(match[1]) + 1 if match[1] else 0}"

        return {
            re.sub(r"^(?:stem|layers\.(\d))", stage, n): x
            for n, x in tensors.items()
            if not n.startswith("logits.")
        }

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.stages[: self._settled].eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.standardizes or self._statistics:
            images = normalize(255 * images, *self._statistics)
        x, maps = channels_last(images), []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            maps += [x] * (number in self.taps)
        return maps
