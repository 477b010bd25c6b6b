"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import collections
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from core.nn import TransformerBlock


class _Variant(NamedTuple):
    width: int
    depth: int
    heads: int


VITS = {
    "vit-tiny": _Variant(width=192, depth=12, heads=3),
    "vit-small": _Variant(width=384, depth=12, heads=6),
    "vit-base": _Variant(width=768, depth=12, heads=12),
    "vit-large": _Variant(width=1024, depth=24, heads=16),
}
_PATCH = 16


class VisionTransformer(nn.Module):
    """Images [B, channels, size, size] → logits [B, classes], from a class token over 16×16 patches.

    Args:
        name: One of `VITS`.
        drop_path: The last block's rate of stochastic depth. It rises linearly from 0 in the first.
    """

    def __init__(
        self,
        name: str,
        channels: int,
        size: int,
        classes: int,
        dropout: float,
        attention_dropout: float,
        drop_path: float,
    ) -> None:
        super().__init__()
        width, depth, heads = VITS[name]
        patches = (size // _PATCH) ** 2
        self.cls_token = nn.Parameter(nn.init.normal_(torch.empty(1, 1, width), std=0.02))
        self.pos_embed = nn.Parameter(nn.init.normal_(torch.empty(1, 1 + patches, width), std=0.02))
        self.stem = nn.Sequential(collections.OrderedDict(conv=nn.Conv2d(channels, width, _PATCH, _PATCH)))
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential()
        for index in range(depth):
            rate = drop_path * index / (depth - 1)
            self.layers.append(
                TransformerBlock(
                    width, heads, dropout=dropout, attention_dropout=attention_dropout, drop_path=rate
                )
            )
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        patches = rearrange(self.stem(images), "b d h w -> b (h w) d")
        class_token = self.cls_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches], 1) + self.pos_embed
        tokens = self.layers(self.dropout(tokens))
        return self.logits(self.norm(tokens[:, 0]))
