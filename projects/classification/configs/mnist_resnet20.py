"""ResNet-20 on MNIST. Published top-1: 99.19, with digits mirrored (augment.flip=0.5).

Upstream gives no recipe for it, so this is that of its MLP.
"""

from ml_collections import ConfigDict

from core.config import extended
from projects.classification.configs import mnist_mlp


def get_config() -> ConfigDict:
    return extended(mnist_mlp.get_config(), model={"name": "resnet20"})
