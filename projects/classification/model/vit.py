"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import collections
from typing import NamedTuple

import torch
from einops import rearrange
from ml_collections import ConfigDict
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
        options: The config's `model` section. Its `drop_path` is the last block's rate of stochastic depth,
            which rises linearly from 0 in the first.
    """

    def __init__(self, options: ConfigDict, channels: int, size: int, classes: int) -> None:
        super().__init__()
        width, depth, heads = VITS[options.name]
        patches = (size // _PATCH) ** 2
        self.cls_token = nn.Parameter(nn.init.normal_(torch.empty(1, 1, width), std=0.02))
        self.pos_embed = nn.Parameter(nn.init.normal_(torch.empty(1, 1 + patches, width), std=0.02))
        self.stem = nn.Sequential(collections.OrderedDict(conv=nn.Conv2d(channels, width, _PATCH, _PATCH)))
        self.dropout = nn.Dropout(options.dropout)
        self.layers = nn.Sequential()
        dropouts = {"dropout": options.dropout, "attention_dropout": options.attention_dropout}
        for index in range(depth):
            rate = options.drop_path * index / (depth - 1)
            self.layers.append(TransformerBlock(width, heads, drop_path=rate, **dropouts))
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        patches = rearrange(self.stem(images), "b d h w -> b (h w) d")
        class_token = self.cls_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches], 1) + self.pos_embed
        tokens = self.layers(self.dropout(tokens))
        return self.logits(self.norm(tokens[:, 0]))
