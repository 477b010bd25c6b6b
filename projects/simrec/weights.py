"""Imports upstream's checkpoints and pretrained backbones."""

import dataclasses
from pathlib import Path

from core.errors import UserError, abridge
from core.model import Skeleton
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from projects.simrec.models.backbones import Backbone
from third_party import darknet, simrec, timm


def _backbone(name: str, tensors: Params) -> Weights:
    return Weights(tensors, {"model": {"backbone": name}}, covers="backbone.*")


def _from_darknet(path: Path) -> Weights:
    """YOLOv3's weights have the backbone's 58 convolutions, and an ImageNet classifier's the first 52."""
    shapes = Skeleton(lambda: Backbone("darknet53"), training=False).shapes()["params"]
    kernels = {
        f"backbone.{name.removesuffix('.conv.weight')}": x.shape for name, x in shapes.items() if x.ndim == 4
    }
    count = darknet.darknet53_convolutions(path, list(kernels.values()))
    weights = _backbone("darknet53", darknet.read_units(path, dict(list(kernels.items())[:count])))
    if count == len(kernels):
        return weights
    # The pattern picks stages 0 to 10.
    return dataclasses.replace(weights, covers="backbone.stages.?[.0]*")


def import_weights(path: Path) -> Weights:
    """Reads a whole model, a CSPDarknet or ResNet state dict, or DarkNet53 in Darknet's own format."""
    if path.is_dir():
        files = abridge(sorted(file.name for file in path.glob("*.pth")))
        raise UserError(f"{path} is no run of ours. Give one of its files as init.weights: {files}.")
    if path.suffix == ".weights" or ".conv." in path.name:
        return _from_darknet(path)
    tensors = as_state_dict(load_torch(path), path)
    if timm.is_resnet(tensors):
        resnet = timm.from_resnet(tensors)
        return _backbone(
            resnet.config.get("model", {}).get("name", "resnet"), Backbone.from_resnet(resnet.tensors)
        )
    tensors = simrec.convert(tensors)
    backbone = "cspdarknet" if "backbone.stages.9.cv1.conv.weight" in tensors else "darknet53"
    if "text.embedding.weight" not in tensors:
        # A detector's file goes on past the backbone's ten stages.
        own = {f"backbone.stages.{stage}." for stage in range(10 if backbone == "cspdarknet" else 14)}
        return _backbone(backbone, {name: x for name, x in tensors.items() if name.startswith(tuple(own))})
    model = {"name": "mcn" if "head.aspp.out.weight" in tensors else "simrec", "backbone": backbone}
    return Weights(
        tensors,
        {"model": model | {"transposed_garan": True}},
        {"words": len(tensors["text.embedding.weight"])},
    )
