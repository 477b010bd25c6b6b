"""The classifiers. Each maps normalised images [B, C, S, S] to logits [B, classes]."""

import math

from torch import nn

from core.nn import RESNETS, ResNet
from projects.classification.model.mobilenet import MOBILENETS, MobileNet
from projects.classification.model.plain import VGGS, ConvNet, Mlp, Vgg
from projects.classification.model.vit import VITS, VisionTransformer

STRIDES = {
    "mlp": 1,
    "convnet": 4,
    **dict.fromkeys(VGGS, 16),
    **{name: 8 if layout.for_cifar else 32 for name, layout in RESNETS.items()},
    **dict.fromkeys(MOBILENETS, 32),
    **dict.fromkeys(VITS, 16),
}
"""Each model type's total stride."""


def input_size(name: str, size: int) -> int:
    """`size` rounded up to a multiple of the model's stride."""
    stride = STRIDES[name]
    return math.ceil(size / stride) * stride


def output_layer(name: str) -> str:
    """The name of the layer that gives the logits."""
    if name == "mlp" or name in VGGS:
        return "logits.3"
    return "logits.2" if name.startswith("mobilenetv3") else "logits"


def build_model(
    name: str,
    channels: int,
    size: int,
    classes: int,
    *,
    hidden_channels: int = 2048,
    depth_multiplier: float = 1.0,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    drop_path: float = 0.0,
) -> nn.Module:
    """An initialised model, for images [B, channels, S, S] with S = `input_size(name, size)`.

    Args:
        name: One of the types in `STRIDES`. Each ignores the options that are for the others.
        hidden_channels: The width of the MLP's and VGG's hidden layer.
        depth_multiplier: Scales the widths of MobileNets and the convnet.
        dropout: For the MLP, convnet, VGG and ViT.
        attention_dropout, drop_path: For the ViT.
    """
    size = input_size(name, size)
    model: nn.Module
    if name == "mlp":
        model = Mlp(channels * size * size, hidden_channels, classes, dropout)
    elif name == "convnet":
        model = ConvNet(channels, size, classes, depth_multiplier, dropout)
    elif name in VGGS:
        model = Vgg(name, channels, hidden_channels, classes, dropout)
    elif name in RESNETS:
        model = ResNet(name, channels, classes)
    elif name in MOBILENETS:
        model = MobileNet(name, channels, classes, depth_multiplier)
    else:
        model = VisionTransformer(name, channels, size, classes, dropout, attention_dropout, drop_path)
    return model.apply(_initialize)


def _initialize(layer: nn.Module) -> None:
    """He initialisation by fan-out for convolutions, N(0, 0.01²) for linear layers, and zero biases."""
    if isinstance(layer, nn.Conv2d):
        fan_out = layer.kernel_size[0] ** 2 * layer.out_channels
        nn.init.normal_(layer.weight, std=(2 / fan_out) ** 0.5)
    elif isinstance(layer, nn.Linear):
        nn.init.normal_(layer.weight, std=0.01)
    else:
        return
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
