"""Fine-tunes all of init.weights on NTU-60 cross-subject, with MAMP's recipe."""

from ml_collections import ConfigDict

from projects.parallelformer.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"workers": 4},
        augment={"rotate": 1.0},
        model={"drop_path": 0.3},
        train={"stage": "finetune", "epochs": 100, "batch_size": 48, "label_smoothing": 0.1},
        eval={"every": 5},
        optim={"lr": 3e-4, "min_lr": 1e-5, "warmup_epochs": 5.0, "beta2": 0.999, "layer_decay": 0.8},
    )
