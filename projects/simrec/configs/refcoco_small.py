"""A small SimREC on a frozen ResNet-18, for a sample of RefCOCO on a CPU. Its flips need English phrases."""

from ml_collections import ConfigDict

from projects.simrec.configs import defaults


def get_config() -> ConfigDict:
    return defaults(
        data={"dataset": "table", "image_size": 160, "workers": 1},
        augment={"multi_scale": (), "flip": 0.5},
        text={"embedding_size": 64, "width": 64, "heads": 2, "min_count": 3, "dropout": 0.1},
        model={"backbone": "resnet18", "trained_stages": 0, "frozen_statistics": True, "width": 96},
        train={"epochs": 16, "clip_norm": 5.0, "ema_decay": 0.99},
        eval={"batch_size": 32, "every": 4, "shuffled": True},
        optim={"lr": 2e-3, "warmup_epochs": 0.5, "weight_decay": 0.1},
        init={"weights": "hf:timm/resnet18.a1_in1k"},
    )
