"""Fine-tunes the demo's run, given as init.weights, on its synthetic labelled shapes."""

from ml_collections import ConfigDict

from projects.vipformer.configs import demo, finetuning


def get_config() -> ConfigDict:
    return finetuning(
        demo.get_config(), "modelnet40", augment={"in_finetuning": True}, train={"batch_size": 24}
    )
