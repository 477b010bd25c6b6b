"""Fine-tunes init.weights on ScanObjectNN. Published, from part of the test set: 90.72."""

from ml_collections import ConfigDict

from projects.vipformer.configs import finetuning, published


def get_config() -> ConfigDict:
    return finetuning(published(), "scanobjectnn", data={"normalize": False}, train={"batch_size": 1080})
