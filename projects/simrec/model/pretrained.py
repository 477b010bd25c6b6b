"""Pretrained networks of transformers and timm, and the fitting of their maps to the neck's three."""

from collections.abc import Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import backbones
from core.backbones import Description, ImageBackbone, layer_groups
from core.data import Spec
from core.data.augment import normalize
from core.errors import UserError
from projects.simrec.model.backbones import count_frozen, leaky_unit

IMAGE_NETWORK = "backbone"
TEXT_NETWORK = "text.embedding"
_STRIDES = (8, 16, 32)
_COORDINATE_CHANNELS = 2


def describe_networks(config: ConfigDict, spec: Spec) -> dict[str, Description]:
    """The config's pretrained networks by their names in the model, from the spec or else their sources."""
    networks = {}
    if backbones.is_pretrained(config.model.backbone):
        networks[IMAGE_NETWORK] = backbones.describe_images(config.model.backbone, spec)
    if config.text.encoder:
        networks[TEXT_NETWORK] = backbones.describe_text(config.text.encoder, spec)
    return networks


class PretrainedBackbone(ImageBackbone):
    """Images [B, 3, H, W] in 0 … 1 → the network's maps [B, C, h, w]: one from a transformer, else several.

    With `model.frozen_statistics`, the stages that do not train use neither dropout nor batch statistics.
    """

    def __init__(self, config: ConfigDict, description: Description) -> None:
        super().__init__(description)
        if not description["map_widths"]:
            raise UserError(f"{description['location']} gives no feature maps, which grounding needs.")
        view = config.data if config.data.mean else description["view"]
        self._statistics = (view["mean"], view["std"])

        # The first group is the stem, and each other one a block.
        params = dict(self.named_parameters(IMAGE_NETWORK))
        groups = layer_groups(description, IMAGE_NETWORK, params)
        frozen_groups = count_frozen(len(groups), config.model.trained_stages)
        for group in groups[:frozen_groups]:
            for name in group:
                params[name].requires_grad_(False)
        frozen_blocks = max(0, frozen_groups - 1)
        self._trained_blocks = description["blocks"][frozen_blocks:]
        self._stays_in_eval_mode = config.model.frozen_statistics and frozen_groups > 0

    def train(self, mode: bool = True) -> "PretrainedBackbone":
        super().train(mode and not self._stays_in_eval_mode)
        for block in self._trained_blocks:
            self.network.get_submodule(block).train(mode)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        return self.feature_maps(normalize(255 * images, *self._statistics))


def _resampling_matrix(before: int, after: int, like: Tensor) -> Tensor:
    """[after, before]: linear interpolation with half-pixel centres, and antialiasing when it shrinks."""
    scale = before / after
    output_centres = (torch.arange(after, device=like.device) + 0.5) * scale
    input_centres = torch.arange(before, device=like.device) + 0.5
    distances = (input_centres - output_centres[:, None]).abs()
    weights = (1 - distances / max(1.0, scale)).clamp(min=0)
    return (weights / weights.sum(1, keepdim=True)).to(like.dtype)


def resize_map(x: Tensor, rows: int, columns: int) -> Tensor:
    """[B, C, rows, columns], from a map [B, C, h, w], as antialiased bilinear `interpolate` gives it.

    It is two matrix products, whose gradient is deterministic on a GPU, unlike that of `interpolate`.
    """
    if x.shape[2:] == (rows, columns):
        return x
    vertical = _resampling_matrix(x.shape[2], rows, x)
    horizontal = _resampling_matrix(x.shape[3], columns, x)
    return vertical @ x @ horizontal.T


def _with_coordinates(x: Tensor) -> Tensor:
    """Appends each cell's column and row, from −1 to 1, which words such as "left" refer to."""
    rows = torch.linspace(-1, 1, x.shape[2], device=x.device, dtype=x.dtype)
    columns = torch.linspace(-1, 1, x.shape[3], device=x.device, dtype=x.dtype)
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"))
    return torch.cat([x, grid.expand(x.shape[0], -1, -1, -1)], 1)


class Pyramid(nn.Module):
    """Projects a backbone's maps, resizes them to strides 8, 16 and 32, and appends coordinates.

    A transformer's one map is resized to all three strides, as in ViTDet (Li et al., 2022).

    Args:
        map_widths: The channels of each of the backbone's maps, the finest first.
        width: The channels that they are projected to.
        dropout: The rate at which whole channels of the backbone's maps are dropped.

    Attributes:
        widths: The channels of the three results.
    """

    def __init__(self, map_widths: Sequence[int], width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.projections = nn.ModuleList(leaky_unit(channels, width, 1) for channels in map_widths)
        self.widths = (width + _COORDINATE_CHANNELS,) * len(_STRIDES)

    def forward(self, maps: Sequence[Tensor], size: Sequence[int]) -> list[Tensor]:
        """Three maps [B, width + 2, H / stride, W / stride], for images of `size` (H, W)."""
        height, width = size
        projected = [layer(self.dropout(x)) for layer, x in zip(self.projections, maps, strict=True)]
        while len(projected) < len(_STRIDES):
            projected.insert(0, projected[0])
        return [
            _with_coordinates(resize_map(x, height // stride, width // stride))
            for x, stride in zip(projected, _STRIDES, strict=True)
        ]
