"""The project's own visual backbones: CSPDarknet, DarkNet53 and ResNets.

A "unit" is a convolution, batch norm and an activation. Upstream's checkpoints decide the layers' names.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core.data.augment import normalize
from core.nn import Block, ConvUnit, ResNet, channels_last

BACKBONES = ("cspdarknet", "darknet53", "resnet18", "resnet34", "resnet50", "resnet101")
LEAKY_SLOPE = 0.1

_leaky_relu_ = functools.partial(nn.functional.leaky_relu_, negative_slope=LEAKY_SLOPE)
leaky_unit = functools.partial(ConvUnit, activation=_leaky_relu_)
silu_unit = functools.partial(ConvUnit, activation=nn.functional.silu)


def count_frozen(stages: int, trained_stages: int) -> int:
    """How many of the first stages are frozen when the last `trained_stages` train, or all if negative."""
    return 0 if trained_stages < 0 else max(0, stages - trained_stages)


class _Residuals(Block):
    """`count` times x ← x + unit₃ₓ₃(unit₁ₓ₁(x)), through `hidden` channels. Without `skip`, x isn't added."""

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


class _CrossStagePartial(nn.Module):
    """A CSP stage (Wang et al., 2020): half of the channels go through the residuals, and half past them."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        half = width // 2
        self.cv1 = silu_unit(width, half, 1)
        self.cv2 = silu_unit(width, half, 1)
        self.cv3 = silu_unit(width, width, 1)
        self.m = _Residuals(silu_unit, half, half, count)

    def forward(self, x: Tensor) -> Tensor:
        through = self.m(self.cv1(x))
        past = self.cv2(x)
        return self.cv3(torch.cat([through, past], 1))


class _PyramidPooling(nn.Module):
    """YOLOv5's SPPF: cv2([u, Pu, P²u, P³u]), where u = cv1(x) and P is a 5×5 max-pool of stride 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cv1 = silu_unit(width, width // 2, 1)
        self.cv2 = silu_unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.cv1(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], kernel_size=5, stride=1, padding=2))
        return self.cv2(torch.cat(levels, 1))


def _cspdarknet_stages(base: int, depth: float) -> list[nn.Module]:
    """The ten stages of YOLOv5's backbone."""
    width = 2 * base
    stages: list[nn.Module] = [silu_unit(3, width, 6, stride=2)]
    for count in (3, 6, 9, 3):
        stages.append(silu_unit(width, 2 * width, 3, stride=2))
        width *= 2
        stages.append(_CrossStagePartial(width, round(depth * count)))
    stages.append(_PyramidPooling(width))
    return stages


def _darknet53_stages(base: int, depth: float) -> list[nn.Module]:
    """The eleven stages of DarkNet53 (Redmon and Farhadi, 2018), then the three that YOLOv3 adds."""
    width = base
    stages: list[nn.Module] = [leaky_unit(3, width, 3)]
    for count in (1, 2, 8, 8, 4):
        stages.append(leaky_unit(width, 2 * width, 3, stride=2))
        width *= 2
        stages.append(_Residuals(leaky_unit, width, width // 2, round(depth * count)))
    stages.append(_Residuals(leaky_unit, width, width // 2, round(depth * 2), skip=False))
    stages.append(leaky_unit(width, width // 2, 1))
    stages.append(leaky_unit(width // 2, width, 3))
    return stages


class Backbone(nn.Module):
    """Images [B, 3, H, W] in 0 … 1 → three maps [B, C, H / s, W / s], at strides s = 8, 16 and 32.

    A darknet's last map has 32 · `model.backbone_base` channels. Without `data.mean` and `data.std`, a ResNet
    normalises its pixels as for ImageNet, and a darknet does not normalise them.

    Attributes:
        taps: The numbers of the stages that give the three maps.
        widths: Their channels.
    """

    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        name, base, depth = config.model.backbone, config.model.backbone_base, config.model.backbone_depth
        is_resnet = name.startswith("resnet")
        self.widths: Sequence[int] = (8 * base, 16 * base, 32 * base)
        if is_resnet:
            resnet = ResNet(name)
            stages = [resnet.stem, *resnet.layers]
            self.taps = (2, 3, 4)
            self.widths = resnet.widths[1:]
        elif name == "cspdarknet":
            stages = _cspdarknet_stages(base, depth)
            self.taps = (4, 6, 9)
        else:
            stages = _darknet53_stages(base, depth)
            self.taps = (6, 8, 13)
        self.stages = nn.ModuleList(stages)

        frozen = count_frozen(len(stages), config.model.trained_stages)
        self.stages[:frozen].requires_grad_(False)
        self._stages_in_eval_mode = frozen if config.model.frozen_statistics else 0
        self._statistics = (config.data.mean, config.data.std) if config.data.mean else ()
        self._normalizes = is_resnet or bool(self._statistics)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        self.stages[: self._stages_in_eval_mode].eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._normalizes:
            images = normalize(255 * images, *self._statistics)
        x = channels_last(images)
        maps = []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            if number in self.taps:
                maps.append(x)
        return maps
