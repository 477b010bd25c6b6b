"""Fine-tunes a merged_pretrain run, given as init.weights, on RefCOCO: upstream's recipe."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(data={"workers": 8}, text={"freeze_embedding": True}, train={"batch_size": 4})
