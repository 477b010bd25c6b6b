"""MobileNetV2 on ILSVRC2012. Published top-1: 69.55.

Upstream gives no recipe for it, so this is that of its ResNet-50.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "imagenet", "image_size": 224, "workers": 8},
        model={"name": "mobilenetv2"},
        train={"epochs": 90, "batch_size": 256},
    )
