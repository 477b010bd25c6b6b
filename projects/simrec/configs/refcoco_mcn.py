"""MCN on RefCOCO: upstream's recipe. Give it DarkNet53 as init.weights, and text.vectors."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"workers": 8},
        augment={"multi_scale": ()},
        text={"layers": 3},
        model={"name": "mcn", "backbone": "darknet53"},
        train={"epochs": 39, "ema_decay": 0.0, "sync_bn": True},
        optim={"schedule": "step"},
    )
