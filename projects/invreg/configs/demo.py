"""A small IResNet on synthetic cartoon faces with a majority and a minority group. No download."""

from ml_collections import ConfigDict

from projects.invreg.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        seed=0,
        data={
            "synthetic_identities": 200,
            "image_size": 32,
            "test_pairs": ("synthetic_majority", "synthetic_minority"),
        },
        model={"name": "small", "embedding_size": 64, "dropout": 0.0},
        head={"scale": 16.0, "margin": 0.3},
        partition={"method": "spread", "at_epochs": (1,)},
        penalty={"weight": 5.0},
        train={"epochs": 10, "batch_size": 100},
        eval={"far": 0.01, "every": 5},
        optim={"schedule": "cosine", "warmup_steps": 10},
    )
