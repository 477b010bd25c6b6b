"""Fine-tunes init.weights on ScanObjectNN. Published, from part of the test set: 90.72."""

from ml_collections import ConfigDict

from projects.vipformer.configs import defaults, finetuning


def get_config() -> ConfigDict:
    return finetuning(defaults(), "scanobjectnn", data={"normalize": False}, train={"batch_size": 1080})
