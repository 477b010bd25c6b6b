"""Imports upstream's checkpoints and pretrained backbones."""

import dataclasses
from pathlib import Path

from core.errors import UserError, abridge
from core.model import Skeleton
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from projects.simrec.data.spec import GroundingSpec
from projects.simrec.initial_weights import WORD_VECTORS
from projects.simrec.model.backbones import Backbone
from third_party import darknet, simrec, timm

_STAGE_COUNTS = {"cspdarknet": 10, "darknet53": 14}
_STAGES_0_TO_10 = "backbone.stages.?[.0]*"  # A shell pattern: any one digit and a dot, or "10".


def _backbone_weights(name: str, tensors: Params) -> Weights:
    return Weights(tensors, {"model": {"backbone": name}}, covers="backbone.*")


def _darknet53_kernels() -> dict[str, tuple[int, ...]]:
    """The shape of each unit's kernel by the unit's name, in the network's order."""
    params = Skeleton(lambda: Backbone("darknet53"), training=False).shapes()["params"]
    kernels = {}
    for name, param in params.items():
        if name.endswith(".conv.weight"):
            unit = name.removesuffix(".conv.weight")
            kernels[f"backbone.{unit}"] = tuple(param.shape)
    return kernels


def _from_darknet(path: Path) -> Weights:
    """YOLOv3's weights have the backbone's 58 convolutions, and an ImageNet classifier's the first 52."""
    kernels = _darknet53_kernels()
    count = darknet.darknet53_convolutions(path, list(kernels.values()))
    stored = dict(list(kernels.items())[:count])
    weights = _backbone_weights("darknet53", darknet.read_units(path, stored))
    if count < len(kernels):
        return dataclasses.replace(weights, covers=_STAGES_0_TO_10)
    return weights


def _from_resnet(state_dict: Params) -> Weights:
    resnet = timm.from_resnet(state_dict)
    name = resnet.config.get("model", {}).get("name", "resnet")
    return _backbone_weights(name, Backbone.from_resnet(resnet.tensors))


def _from_upstream(state_dict: Params) -> Weights:
    tensors = simrec.convert(state_dict)
    backbone = "cspdarknet" if "backbone.stages.9.cv1.conv.weight" in tensors else "darknet53"
    if WORD_VECTORS not in tensors:
        # This is a detector's file, which goes on past the backbone's stages.
        stages = tuple(f"backbone.stages.{stage}." for stage in range(_STAGE_COUNTS[backbone]))
        own_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(stages)}
        return _backbone_weights(backbone, own_tensors)
    model = {
        "name": "mcn" if "head.aspp.out.weight" in tensors else "simrec",
        "backbone": backbone,
        "transposed_garan": True,
    }
    return Weights(tensors, {"model": model}, GroundingSpec(words=len(tensors[WORD_VECTORS])))


def import_weights(path: Path) -> Weights:
    """Reads a whole model, a darknet's or ResNet's state dict, or DarkNet53 in Darknet's own format."""
    if path.is_dir():
        files = abridge(sorted(file.name for file in path.glob("*.pth")))
        raise UserError(f"{path} is no run of ours. Give one of its files as init.weights: {files}.")
    if path.suffix == ".weights" or ".conv." in path.name:
        return _from_darknet(path)
    state_dict = as_state_dict(load_torch(path), path)
    if timm.is_resnet(state_dict):
        return _from_resnet(state_dict)
    return _from_upstream(state_dict)
