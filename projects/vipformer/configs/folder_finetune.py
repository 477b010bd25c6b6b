"""Fine-tunes init.weights on your own class folders of clouds or meshes. Set data.root."""

from ml_collections import ConfigDict

from core.config import extended
from projects.vipformer.configs import psb_finetune


def get_config() -> ConfigDict:
    data = {"dataset": "folder", "ignored_labels": (), "stratify": True}
    return extended(psb_finetune.get_config(), data=data)
