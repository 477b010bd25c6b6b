"""A small IResNet trained on the people of LFW's folds 1-6 and verified on folds 7-8, on a CPU."""

from ml_collections import ConfigDict

from projects.invreg.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        seed=0,
        data={
            "test_pairs": ("pairs",),
            "train_folds": (1, 2, 3, 4, 5, 6),
            "test_folds": (7, 8),
            "workers": 1,
        },
        augment={"warp": 0.06, "color_jitter": 0.4, "erase": 0.3},
        model={"name": "small", "embedding_size": 128, "dropout": 0.2, "shrink": 2},
        head={"margin_type": "cosface", "scale": 24.0, "margin": 0.2},
        partition={"at_epochs": (4, 12)},
        penalty={"weight": 0.01},
        train={"epochs": 20, "batch_size": 64},
        eval={"every": 5},
        optim={"schedule": "cosine", "warmup_steps": 50, "weight_decay": 2e-3},
    )
