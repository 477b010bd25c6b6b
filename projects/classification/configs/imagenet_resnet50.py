"""ResNet-50 on ILSVRC2012. Published top-1: 76.43."""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "imagenet", "image_size": 224, "workers": 8},
        model={"name": "resnet50"},
        train={"epochs": 90, "batch_size": 256},
    )
