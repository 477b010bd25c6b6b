"""Imports weights that were trained elsewhere."""

from pathlib import Path

from core.storage import Weights, as_state_dict, load_torch
from third_party import hlld_classification, timm


def import_weights(path: Path) -> Weights:
    """Reads a checkpoint or state dict of hlld/classification, or a ResNet of timm or torchvision."""
    content = load_torch(path, hlld_classification.STAND_INS)
    if hlld_classification.is_checkpoint(content):
        return hlld_classification.from_checkpoint(content)
    state_dict = as_state_dict(content, path)
    return (
        timm.from_resnet(state_dict)
        if timm.is_resnet(state_dict)
        else Weights(hlld_classification.rename(state_dict))
    )
