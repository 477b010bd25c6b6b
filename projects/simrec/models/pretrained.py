"""Pretrained image networks of transformers and timm, fitted to the three maps that the neck takes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from core.backbones import Description, ImageBackbone, layer_groups
from core.data.augment import normalize
from core.errors import UserError
from projects.simrec.models.backbones import leaky_unit

_STRIDES = (8, 16, 32)


class PretrainedBackbone(ImageBackbone):
    """Images [B, 3, H, W] in 0 … 1 → the network's feature maps.

    Args:
        trained_stages: How many of its last layers or stages train; negative for all of the network.
        frozen_statistics: The others stay in evaluation mode, without dropout or new batch statistics.
        statistics: The pixels' mean and standard deviation, in place of the network's own.
    """

    def __init__(
        self,
        description: Description,
        trained_stages: int,
        frozen_statistics: bool,
        statistics: Sequence[Sequence[float]] = (),
    ) -> None:
        super().__init__(description)
        if not description["map_widths"]:
            raise UserError(f"{description['location']} gives no feature maps, which grounding needs.")
        self._mean, self._std = statistics or (description["view"]["mean"], description["view"]["std"])
        params = dict(self.named_parameters("backbone"))
        groups = layer_groups(description, "backbone", params)
        frozen = max(0, len(groups) - trained_stages) if trained_stages >= 0 else 0
        for group in groups[:frozen]:
            for name in group:
                params[name].requires_grad_(False)
        self._settles = frozen_statistics and frozen > 0
        self._trained_blocks = description["blocks"][max(0, frozen - 1) :]

    def train(self, mode: bool = True) -> "PretrainedBackbone":
        super().train(mode and not self._settles)
        for block in self._trained_blocks:
            self.network.get_submodule(block).train(mode)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        return self.feature_maps(normalize(255 * images, self._mean, self._std))


def _resampling(before: int, after: int, like: Tensor) -> Tensor:
    """[after, before]: linear interpolation with half-pixel centres, widened to average when shrinking."""
    scale = before / after
    centres = (torch.arange(after, device=like.device) + 0.5) * scale
    distances = (torch.arange(before, device=like.device) + 0.5 - centres[:, None]).abs()
    weights = (1 - distances / max(1.0, scale)).clamp(min=0)
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)


def _resized(x: Tensor, rows: int, columns: int) -> Tensor:
    """As two matrix products, whose gradient is deterministic on a GPU, unlike that of `interpolate`."""
    if x.shape[2:] == (rows, columns):
        return x
    return _resampling(x.shape[2], rows, x) @ x @ _resampling(x.shape[3], columns, x).T


def _with_coordinates(x: Tensor) -> Tensor:
    """Two more channels, each cell's column and row from −1 to 1, which words such as "left" refer to."""
    down, across = (torch.linspace(-1, 1, size, device=x.device, dtype=x.dtype) for size in x.shape[2:])
    grid = torch.stack(torch.meshgrid(across, down, indexing="xy"))
    return torch.cat([x, grid.expand(x.shape[0], -1, -1, -1)], 1)


class Pyramid(nn.Module):
    """A backbone's maps → maps of `width` + 2 channels at strides 8, 16 and 32.

    A transformer's one map is resized to all three, as in ViTDet (Li et al., 2022).
    """

    def __init__(self, map_widths: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.projections = nn.ModuleList(leaky_unit(channels, width, 1) for channels in map_widths)
        self.widths = (width + 2,) * len(_STRIDES)

    def forward(self, maps: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        """`size` is the images' (height, width)."""
        projected = [layer(self.dropout(x)) for layer, x in zip(self.projections, maps, strict=True)]
        projected = projected[:1] * (len(_STRIDES) - len(projected)) + projected
        return [
            _with_coordinates(_resized(x, size[0] // stride, size[1] // stride))
            for x, stride in zip(projected, _STRIDES, strict=True)
        ]
