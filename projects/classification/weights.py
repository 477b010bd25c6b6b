"""Imports weights that were trained elsewhere."""

import dataclasses
import math
from pathlib import Path

from core.nn import RESNETS
from core.storage import Weights, as_state_dict, load_torch
from third_party import hlld_classification, timm


def import_weights(path: Path) -> Weights:
    """Reads a checkpoint or state dict of hlld/classification, or a ResNet of timm or torchvision."""
    content = load_torch(path, hlld_classification.STAND_INS)
    if hlld_classification.is_checkpoint(content):
        return _with_upstreams_view(hlld_classification.from_checkpoint(content))
    state_dict = as_state_dict(content, path)
    if timm.is_resnet(state_dict):
        return timm.with_preprocessing(timm.from_resnet(state_dict), path)
    return _with_upstreams_view(Weights(hlld_classification.rename(state_dict)))


def _with_upstreams_view(weights: Weights) -> Weights:
    """Upstream squashes a folder's image to a square 1.143 times too large.

    Its files do not hold the input's size. CIFAR ResNets are taken to have 32 pixels, and a ViT's positions
    tell its own.
    """
    data = {"eval_zoom": 1.143, "keep_aspect": False, "interpolation": ""}
    layout = RESNETS.get(weights.config.get("model", {}).get("name"))
    spec = {"image_size": 32} if layout and layout.for_cifar else {}
    stem = weights.tensors.get("stem.conv.weight", weights.tensors.get("stem.0.conv.weight"))
    if stem is not None and stem.shape[1] == 1:
        spec["channels"] = 1
    if stem is not None and "pos_embed" in weights.tensors:
        patches = weights.tensors["pos_embed"].shape[1] - 1
        spec["image_size"] = stem.shape[-1] * math.isqrt(patches)
    return dataclasses.replace(weights, config=weights.config | {"data": data}, spec=spec | weights.spec)
