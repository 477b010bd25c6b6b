"""The modules that a project's model holds. Each is built with random weights: see `pretrained_tensors`."""

import inspect
from collections.abc import Iterable
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from core.backbones.description import Description
from core.backbones.libraries import build_network

_STRIDES = (8, 16, 32)


class ImageBackbone(nn.Module):
    """Normalised images [B, 3, H, W] → pooled features [B, width]. The library's module is `network`."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.network: Any = build_network(description["library"], description["architecture"])
        self._is_timm = description["library"] == "timm"
        if self._is_timm:
            strides = [stage["reduction"] for stage in _timm_stages(self.network)]
            self._patch = strides[-1] if len(set(strides)) == 1 else 0
        else:
            config: Any = self.network.config
            has_stages = hasattr(config, "depths") or not isinstance(getattr(config, "patch_size", None), int)
            self._patch = 0 if has_stages else config.patch_size
        resizes = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def _in_whole_patches(self, images: Tensor) -> Tensor:
        """A transformer would pass over the pixels beyond its last patch."""
        if not self._patch or all(side % self._patch == 0 for side in images.shape[2:]):
            return images
        sides = [max(1, round(side / self._patch)) * self._patch for side in images.shape[2:]]
        return nn.functional.interpolate(images, sides, mode="bilinear")

    def forward(self, images: Tensor) -> Tensor:
        """The library's pooled output. Without one, it is the class token, or else the mean over places."""
        images = self._in_whole_patches(images)
        if self._is_timm:
            return self.network(images)
        outputs = self.network(pixel_values=images, **self._options)
        if outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        has_class_token = self._patch and last.shape[1] > images[0, 0].numel() // self._patch**2
        return last[:, 0] if has_class_token else last.mean(1)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """[B, C, h, w] each: a transformer's last patch tokens, or else the maps at strides 8, 16 and 32."""
        images = self._in_whole_patches(images)
        if self._is_timm:
            count = 1 if self._patch else len(_STRIDES)
            return self.network.forward_intermediates(
                images, indices=count, norm=True, output_fmt="NCHW", intermediates_only=True
            )
        outputs = self.network(pixel_values=images, output_hidden_states=not self._patch, **self._options)
        if self._patch:
            rows, columns = (side // self._patch for side in images.shape[2:])
            patches = outputs.last_hidden_state[:, -rows * columns :]  # After any class and register tokens.
            return [rearrange(patches, "b (y x) c -> b c y x", y=rows)]
        maps = outputs.get("reshaped_hidden_states") or outputs.hidden_states
        last_of_stride = {round(images.shape[2] / x.shape[2]): x for x in maps if x.ndim == 4}
        return [last_of_stride[stride] for stride in _STRIDES if stride in last_of_stride] or [maps[-1]]


def _timm_stages(network: Any) -> list[dict[str, Any]]:
    stages = getattr(network, "feature_info", None) or [{"reduction": 0}]
    return getattr(stages, "info", stages)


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
    """For `optim.layer_decay`: a model's parameter `names`, in its order, by their layer in the backbone.

    The first group is the stem or the embeddings. A final norm joins the last layer.
    """
    starts = [f"{pattern}." for pattern in block_patterns(description, prefix)]
    groups: list[list[str]] = [[] for _ in range(1 + len(starts))]
    depth = 0
    for name in names:
        if name.startswith(f"{prefix}."):
            depth = next((place for place, start in enumerate(starts, 1) if name.startswith(start)), depth)
            groups[depth].append(name)
    return groups
