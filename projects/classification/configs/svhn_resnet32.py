"""ResNet-32 on SVHN. Published top-1: 96.11, with digits mirrored (augment.flip=0.5).

Upstream gives no recipe for it, so this is its default one.
"""

from ml_collections import ConfigDict

from projects.classification.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"dataset": "svhn"}, augment={"flip": 0.0}, model={"name": "resnet32"})
