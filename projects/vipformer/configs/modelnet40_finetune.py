"""Fine-tunes init.weights on ModelNet40. Published, from part of the test set: 92.48."""

from ml_collections import ConfigDict

from projects.vipformer.configs import defaults, finetuning


def get_config() -> ConfigDict:
    return finetuning(defaults(), "modelnet40", train={"batch_size": 1080})
