"""MobileNetV2 on ILSVRC2012. Published top-1: 69.55.

Upstream gives no recipe for it, so this is that of its ResNet-50.
"""

from ml_collections import ConfigDict

from core.config import extended
from projects.classification.configs import imagenet_resnet50


def get_config() -> ConfigDict:
    return extended(imagenet_resnet50.get_config(), model={"name": "mobilenetv2"})
