"""Fine-tunes init.weights on ModelNet40. Published, from part of the test set: 92.48."""

from ml_collections import ConfigDict

from projects.vipformer.configs import finetuning, published


def get_config() -> ConfigDict:
    return finetuning(published(), "modelnet40", train={"batch_size": 1080})
