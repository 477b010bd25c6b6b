"""Fine-tunes a psb_small run, given as init.weights, on the eleven largest classes."""

from ml_collections import ConfigDict

from projects.vipformer.configs import finetuning, psb_small


def get_config() -> ConfigDict:
    return finetuning(
        psb_small.get_config(),
        "hdf5",
        augment={"in_finetuning": True},
        train={"epochs": 20, "batch_size": 32},
        eval={"every": 5},
        optim={"lr": 1e-3},
    )
