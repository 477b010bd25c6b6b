"""The modules that a project's model holds. Each is built with random weights: see `pretrained_tensors`."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from core.backbones.description import Description
from core.backbones.libraries import build_network

_MAP_STRIDES = (8, 16, 32)


class ImageBackbone(nn.Module):
    """Normalised images [B, 3, H, W] → pooled features [B, width]. The library's module is `network`."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.network: Any = build_network(description["library"], description["architecture"])
        self._is_timm = description["library"] == "timm"
        # 0 unless the network is a transformer with one grid of patches throughout.
        self._patch_size = _timm_patch_size(self.network) if self._is_timm else _patch_size(self.network)
        self._arguments = set(inspect.signature(self.network.forward).parameters)

    def forward(self, images: Tensor) -> Tensor:
        """The library's pooled output. Without one, it is the class token, or else the spatial mean."""
        images = self._resized_to_whole_patches(images)
        if self._is_timm:
            return self.network(images)
        outputs = self._call_transformers(images)
        if outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        if self._patch_size:
            rows, columns = self._grid(images)
            has_class_token = last.shape[1] > rows * columns
            if has_class_token:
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
        if self._patch_size:
            rows, columns = self._grid(images)
            tokens = self._call_transformers(images).last_hidden_state
            patches = tokens[:, -rows * columns :]  # They follow any class and register tokens.
            return [rearrange(patches, "b (y x) c -> b c y x", y=rows)]
        outputs = self._call_transformers(images, output_hidden_states=True)
        maps = outputs.get("reshaped_hidden_states") or outputs.hidden_states
        last_of_stride = {round(images.shape[2] / x.shape[2]): x for x in maps if x.ndim == 4}
        wanted = [last_of_stride[stride] for stride in _MAP_STRIDES if stride in last_of_stride]
        return wanted or [maps[-1]]

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self._patch_size, images.shape[3] // self._patch_size

    def _resized_to_whole_patches(self, images: Tensor) -> Tensor:
        """A transformer would ignore the pixels beyond its last patch."""
        patch = self._patch_size
        if not patch or all(side % patch == 0 for side in images.shape[2:]):
            return images
        sides = [max(1, round(side / patch)) * patch for side in images.shape[2:]]
        return nn.functional.interpolate(images, sides, mode="bilinear")

    def _call_transformers(self, images: Tensor, **options: Any) -> Any:
        if "interpolate_pos_encoding" in self._arguments:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._arguments:
            # MAE's encoder sorts the patches by this noise, so a rising one keeps their order.
            rows, columns = self._grid(images)
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(images.shape[0], -1)
        return self.network(pixel_values=images, **options)


def _patch_size(network: Any) -> int:
    """That of a transformers model, or 0 if it has stages of several resolutions."""
    size = getattr(network.config, "patch_size", None)
    has_stages = hasattr(network.config, "depths")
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
        self.network: Any = build_network(description["library"], description["architecture"])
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
