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
            "min_images": 2,
            "workers": 1,
        },
        model={"name": "small", "embedding_size": 128, "dropout": 0.2, "shrink": 3},
        head={"margin_type": "cosface", "scale": 16.0, "margin": 0.2, "cifp": False},
        partition={"at_epochs": (3, 9)},
        penalty={"weight": 0.01},
        train={"epochs": 15, "batch_size": 64},
        eval={"every": 5},
        optim={"schedule": "cosine", "warmup_steps": 20, "weight_decay": 2e-3},
    )
