"""Imports weights that were trained elsewhere, with the preprocessing that they were evaluated with."""

import dataclasses
import math
from pathlib import Path

from core import backbones
from core.nn import RESNETS
from core.storage import Weights, as_state_dict, load_torch
from projects.classification.data.spec import ImageSpec
from third_party import hlld_classification, timm

INHERITED_KEYS = (
    *("data.eval_zoom", "data.keep_aspect", "data.interpolation", "data.mean", "data.std"),
    *("data.bands", "data.range", "data.no_data"),
)
"""The keys that follow `init.weights`, where those have them and the command line does not."""

# Upstream squashes a folder's image to a square 1.143 times the input's size, and takes the centre crop.
_UPSTREAM_RESIZING = {"eval_zoom": 1.143, "keep_aspect": False, "interpolation": ""}
_CIFAR_SIZE = 32


def import_weights(path: Path) -> Weights:
    """Reads hlld/classification's files, a timm or torchvision ResNet, or a library's saved classifier."""
    if (path / "config.json").is_file():
        return _with_own_head(path)
    content = load_torch(path, hlld_classification.STAND_INS)
    if hlld_classification.is_checkpoint(content):
        return _with_upstream_preprocessing(hlld_classification.from_checkpoint(content))
    state_dict = as_state_dict(content, path)
    if timm.is_resnet(state_dict):
        return timm.with_preprocessing(timm.from_resnet(state_dict), path)
    if path.name in ("model.safetensors", "pytorch_model.bin") and path.with_name("config.json").is_file():
        return _with_own_head(path.parent)
    return _with_upstream_preprocessing(Weights(hlld_classification.rename(state_dict)))


def _with_own_head(folder: Path) -> Weights:
    """The weights of a `PretrainedClassifier`. Their description has their preprocessing."""
    name = str(folder.absolute())
    tensors, spec = backbones.pretrained_classifier(name, "backbone", "logits")
    config = {"model": {"name": name}, "data": {"dataset": "folder"}}
    return Weights(tensors, config, spec, project="classification")


def _with_upstream_preprocessing(weights: Weights) -> Weights:
    config = weights.config | {"data": dict(_UPSTREAM_RESIZING)}
    return dataclasses.replace(weights, config=config, spec=_input_shape(weights) | weights.spec)


def _input_shape(weights: Weights) -> ImageSpec:
    """What the model's type and tensors tell of its input, which upstream's files do not record."""
    spec = ImageSpec()
    resnet = RESNETS.get(weights.config.get("model", {}).get("name"))
    if resnet and resnet.for_cifar:
        spec["image_size"] = _CIFAR_SIZE
    stem = weights.tensors.get("stem.conv.weight", weights.tensors.get("stem.0.conv.weight"))
    if stem is None:
        return spec
    if stem.shape[1] == 1:
        spec["channels"] = 1
    if "pos_embed" in weights.tensors:  # A ViT has a position for each patch, and one for the class token.
        patches = weights.tensors["pos_embed"].shape[1] - 1
        spec["image_size"] = stem.shape[-1] * math.isqrt(patches)
    return spec
