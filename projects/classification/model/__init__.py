"""The classifiers. Each maps normalised images [B, C, S, S] to logits [B, classes]."""

import math

from ml_collections import ConfigDict
from torch import Tensor, nn

from core.backbones import Description, ImageBackbone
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


def build_model(options: ConfigDict, channels: int, size: int, classes: int) -> nn.Module:
    """An initialised model for images [B, channels, size, size], from the config's `model` section."""
    name = options.name
    model: nn.Module
    if name == "mlp":
        model = Mlp(channels * size * size, options.hidden_channels, classes, options.dropout)
    elif name == "convnet":
        model = ConvNet(channels, size, classes, options.depth_multiplier, options.dropout)
    elif name in VGGS:
        model = Vgg(name, channels, options.hidden_channels, classes, options.dropout)
    elif name in RESNETS:
        model = ResNet(name, channels, classes)
    elif name in MOBILENETS:
        model = MobileNet(name, channels, classes, options.depth_multiplier)
    else:
        model = VisionTransformer(options, channels, size, classes)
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


class PretrainedClassifier(nn.Module):
    """Normalised images [B, 3, S, S] → the `backbone`'s pooled features → `logits` [B, classes]."""

    def __init__(self, description: Description, classes: int, dropout: float) -> None:
        super().__init__()
        self.backbone = ImageBackbone(description)
        self.dropout = nn.Dropout(dropout)
        self.logits = nn.Linear(description["width"], classes)
        # Small, so that the first gradients do not undo what the backbone has learned.
        nn.init.normal_(self.logits.weight, std=0.001)
        nn.init.zeros_(self.logits.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.dropout(self.backbone(images)))
