"""A short run through training, two partitions and verification, on synthetic faces, for tests.

Its validation pairs are among its test pairs, which would be refused for real data.
"""

from ml_collections import ConfigDict

from projects.invreg.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        seed=0,
        data={
            "synthetic_identities": 10,
            "image_size": 16,
            "val_pairs": ("synthetic_majority",),
            "test_pairs": ("synthetic_majority", "synthetic_minority"),
        },
        model={"name": "small", "embedding_size": 16, "dropout": 0.0},
        head={"scale": 16.0, "margin": 0.2},
        projection={"size": 8, "epochs": 1, "lr": 0.01},
        partition={"at_epochs": (1, 2), "epochs": 2},
        train={"epochs": 4, "batch_size": 16, "sync_bn": True, "log_every": 1, "checkpoint_every": 4},
        eval={"far": 0.1},
        optim={"lr": 0.01, "schedule": "cosine"},
    )
