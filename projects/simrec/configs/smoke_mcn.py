"""A short run of MCN on synthetic scenes, for tests."""

from ml_collections import ConfigDict

from core.config import extended
from projects.simrec.configs import smoke


def get_config() -> ConfigDict:
    return extended(
        smoke.get_config(),
        augment={"multi_scale": ()},
        model={
            "name": "mcn",
            "backbone": "darknet53",
            "anchors": (24.0, 24.0, 40.0, 40.0),
            "dilations": (2,),
        },
        loss={"consistency_weight": 1.0},
        train={"ema_decay": 0.0},
        optim={"schedule": "step", "milestones": (2,)},
    )
