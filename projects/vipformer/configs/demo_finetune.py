"""Fine-tunes the demo's run, given as init.weights, on its synthetic labelled shapes."""

from ml_collections import ConfigDict

from projects.vipformer.configs import demo, finetuning


def get_config() -> ConfigDict:
    pretraining = demo.get_config()
    return finetuning(pretraining, "modelnet40", augment={"in_finetuning": True}, train={"batch_size": 24})
