"""The modules that a project's model holds. Each is built with random weights: see `pretrained_tensors`."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from core.backbones.description import Description
from core.backbones.libraries import build_network
from core.errors import UserError

_MAP_STRIDES = (8, 16, 32)


class ImageBackbone(nn.Module):
    """Normalised images [B, 3, H, W] → pooled features [B, width]. The library's module is `network`."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.network: Any = build_network(description)
        self._is_timm = description["library"] == "timm"
        self._is_classifier = "classifier" in description
        self._family = description.get("family", "")
        # The path of the plain network within a classifier. Some classifiers are their own.
        inner = [name for name, child in self.network.named_children() if hasattr(child, "main_input_name")]
        self._trunk = inner[0] if inner and self._is_classifier else ""
        trunk = self.network.get_submodule(self._trunk)
        # 0 unless the network is a transformer with one grid of patches throughout.
        self._patch_size = _timm_patch_size(trunk) if self._is_timm else _patch_size(trunk)
        self._arguments = set(inspect.signature(trunk.forward).parameters)

    def forward(self, images: Tensor) -> Tensor:
        """What a classifier's output layer reads. Else the library's pooled output, class token or mean."""
        images = self._resized_to_whole_patches(images)
        if self._is_timm:
            return self.network(images)
        outputs = self._call(self.network, images)
        if self._is_classifier:
            return outputs[0]
        pooled = outputs.get("cls_token_value" if self._family == "cvt" else "pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        if self._family == "pvt" or (self._patch_size and last.shape[1] > math.prod(self._grid(images))):
            return last[:, 0]
        return last.mean(1)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """[B, C, h, w] each: a transformer's last patch tokens, or else the maps at strides 8, 16 and 32."""
        images = self._resized_to_whole_patches(images)
        if self._is_timm:
            count = 1 if self._patch_size else len(_MAP_STRIDES)
            return self.network.forward_intermediates(
                images, indices=count, norm=True, output_fmt="NCHW", intermediates_only=True
            )
        trunk = self.network.get_submodule(self._trunk)
        if self._patch_size:
            rows, columns = self._grid(images)
            last = self._call(trunk, images).last_hidden_state
            if last.ndim == 4:
                return [last]
            if self._family == "yolos":
                last = last[:, : -trunk.config.num_detection_tokens]
            return [_folded(last, rows, columns)]
        outputs = self._call(trunk, images, output_hidden_states=True)
        states = outputs.get("reshaped_hidden_states") or outputs.hidden_states
        states = [x for x in states if isinstance(x, Tensor)]
        if self._family == "hiera":
            states = [rearrange(x, "b y x c -> b c y x") for x in states]
        grids = [(images.shape[2] // stride, images.shape[3] // stride) for stride in _MAP_STRIDES]
        maps = [x for x in states if x.ndim == 4] or [
            _folded(x, *grid) for x in states for grid in grids if x.shape[1] - math.prod(grid) in (0, 1)
        ]
        if not maps:
            raise UserError(f"{type(trunk).__name__} gives no feature maps. Choose another network.")
        last_of_stride = {round(images.shape[2] / x.shape[2]): x for x in maps}
        wanted = [last_of_stride[stride] for stride in _MAP_STRIDES if stride in last_of_stride]
        return wanted or maps[-1:]

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self._patch_size, images.shape[3] // self._patch_size

    def _resized_to_whole_patches(self, images: Tensor) -> Tensor:
        """A transformer would ignore the pixels beyond its last patch."""
        patch = self._patch_size
        if not patch or all(side % patch == 0 for side in images.shape[2:]):
            return images
        sides = [max(1, round(side / patch)) * patch for side in images.shape[2:]]
        return nn.functional.interpolate(images, sides, mode="bilinear")

    def _call(self, network: Any, images: Tensor, **options: Any) -> Any:
        if "interpolate_pos_encoding" in self._arguments:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._arguments and self._patch_size:
            # MAE's encoder sorts the patches by this noise, so a rising one keeps their order.
            rows, columns = self._grid(images)
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(images.shape[0], -1)
        return network(pixel_values=images, **options)


def _folded(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """[B, C, rows, columns] from tokens [B, N, C], whose patches follow any class and register tokens."""
    return rearrange(tokens[:, -rows * columns :], "b (y x) c -> b c y x", y=rows)


def _patch_size(network: Any) -> int:
    """That of a transformers model, or 0 if it has stages of several resolutions."""
    size = getattr(network.config, "patch_size", None)
    has_stages = hasattr(network.config, "depths") or hasattr(network.config, "output_stride")
    return size if isinstance(size, int) and not has_stages else 0


def _timm_patch_size(network: Any) -> int:
    """The stride that all of a timm model's layers share, or 0."""
    feature_info = getattr(network, "feature_info", None) or []
    strides = {stage["reduction"] for stage in getattr(feature_info, "info", feature_info)}
    return strides.pop() if len(strides) == 1 else 0


class TextBackbone(nn.Module):
    """Token ids [B, L], from `Tokenizer` → each token's feature [B, L, width]. Padding is masked."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.network: Any = build_network(description)
        self.padding = description["padding"]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(input_ids=tokens, attention_mask=tokens != self.padding).last_hidden_state


def block_patterns(description: Description, prefix: str) -> tuple[str, ...]:
    """For `Recipe.recompute`: the layers of the backbone that a model holds under the name `prefix`."""
    return tuple(f"{prefix}.network.{block}" for block in description["blocks"])


def layer_groups(description: Description, prefix: str, names: Iterable[str]) -> list[list[str]]:
    """Groups a backbone's parameters by layer, for `optim.layer_decay`.

    Args:
        prefix: The name under which the model holds the backbone.
        names: The model's parameter names, in its own order.

    Returns:
        The names in the stem or the embeddings, and then those in each block. A final norm joins the last.
    """
    blocks = block_patterns(description, prefix)
    groups: list[list[str]] = [[] for _ in range(1 + len(blocks))]
    depth = 0
    for name in names:
        if not name.startswith(f"{prefix}."):
            continue
        for block_depth, block in enumerate(blocks, start=1):
            if name.startswith(f"{block}."):
                depth = block_depth
                break
        groups[depth].append(name)
    return groups
