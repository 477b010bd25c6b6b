"""The model and recipe of lfw_small on your own identity folders or RecordIO file. Set data.root."""

from ml_collections import ConfigDict

from core.config import extended
from projects.invreg.configs import lfw_small


def get_config() -> ConfigDict:
    return extended(
        lfw_small.get_config(),
        data={"test_pairs": (), "train_folds": (), "test_folds": (), "min_images": 1, "holdout": 0.1},
    )
