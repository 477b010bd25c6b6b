"""Layers and architectures that more than one project needs."""

from core.nn.layers import (
    Block,
    ConvUnit,
    Dropout,
    DropPath,
    channels_last,
    global_average,
    in_slices,
    no_autocast,
    per_row,
)
from core.nn.products import Linear
from core.nn.resnet import RESNETS, ResNet
from core.nn.transformer import Mlp, SelfAttention, TransformerBlock, attend

__all__ = ["Block", "Dropout", "Linear"]
