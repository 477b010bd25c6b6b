"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import collections

import torch
from einops import rearrange
from torch import Tensor, nn

from core.nn import TransformerBlock

VITS = {
    # width, depth, heads
    "vit-tiny": (192, 12, 3),
    "vit-small": (384, 12, 6),
    "vit-base": (768, 12, 12),
    "vit-large": (1024, 24, 16),
}
_PATCH = 16


class VisionTransformer(nn.Module):
    """Classifies from a class token. Drop-path rises linearly from 0 in the first block."""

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
        self.cls_token = nn.Parameter(nn.init.normal_(torch.empty(1, 1, width), std=0.02))
        self.pos_embed = nn.Parameter(
            nn.init.normal_(torch.empty(1, 1 + (size // _PATCH) ** 2, width), std=0.02)
        )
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
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self.pos_embed
        return self.logits(self.norm(self.layers(self.dropout(tokens))[:, 0]))
