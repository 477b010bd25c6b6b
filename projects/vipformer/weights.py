"""Imports upstream's checkpoints."""

import logging
from pathlib import Path
from typing import Any

from core.data.folders import files_in, numbered
from core.errors import UserError
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from third_party import shape_sets, vipformer

_log = logging.getLogger(__name__)
_HEADS = ("classifier.", "parts.")
_PART_LAYERS = ("spread2", "fc1", "fc2")
_PUBLISHED_HEADS = {256: 4, 384: 6}


def import_weights(path: Path) -> Weights:
    """Reads a point encoder's file, or the folder with it, and the image encoder's if that lies beside it."""
    if path.is_dir():
        path = _point_encoders_file(path)
    point = as_state_dict(load_torch(path), path)
    if vipformer.is_image_encoder(point):
        raise UserError(f"{path} holds the image encoder. Give the point encoder's file, pc_model_best.pth.")
    twin = path.with_name(path.name.replace("pc_", "img_", 1))
    image = as_state_dict(load_torch(twin), twin) if twin != path and twin.exists() else {}
    later_cross = vipformer.has_later_cross(point)
    if later_cross:
        _log.warning("%s has a second cross layer. Set model.cross_layers as it was in training.", path)
    if "conv3.weight" in point:
        _log.warning("%s does not record which layers its head reads. Check model.taps.", path)
    return convert(point, image, later_cross=later_cross)


def _point_encoders_file(folder: Path) -> Path:
    """Pretraining writes pc_model_best.pth, and fine-tuning model_best.pth."""
    found = (
        files_in(folder, "pc_model_best.pth")
        or files_in(folder, "model_best.pth")
        or files_in(folder, "*.pth")
    )
    if len(found) != 1:
        raise UserError(f"{folder} has neither pc_model_best.pth nor model_best.pth. Give the file itself.")
    return found[0]


def convert(point: Params, image: Params, *, later_cross: bool = False) -> Weights:
    """Upstream's state dicts as weights. A model with a head keeps nothing that only pretraining uses."""
    renamed = vipformer.rename(point, later_cross=later_cross)
    tensors = {name if name.startswith(_HEADS) else f"point.{name}": x for name, x in renamed.items()}
    spec: dict[str, Any] = {"images": bool(image)}
    if any(name.startswith(_HEADS) for name in tensors):
        tensors = {name: x for name, x in tensors.items() if ".projection." not in name}
    else:
        tensors |= {
            f"image.{name}": x for name, x in vipformer.rename(image, later_cross=later_cross).items()
        }
    if "classifier.8.bias" in tensors:
        spec["classes"] = numbered(len(tensors["classifier.8.bias"]))

    model: dict[str, Any] = {"centring": "first3", "patch_width": 128}
    if (matrix := tensors.get("point.trunk.cross.mlp.fc1.weight")) is not None:
        hidden, width = matrix.shape
        layers = sum(name.startswith("point.") and name.endswith("qkv.weight") for name in tensors)
        model |= {"width": width, "mlp_ratio": hidden // width, "layers": layers}
        model |= {"heads": _PUBLISHED_HEADS[width]} if width in _PUBLISHED_HEADS else {}
    if all(f"parts.{layer}.bias" in tensors for layer in _PART_LAYERS):
        model["part_widths"] = tuple(len(tensors[f"parts.{layer}.bias"]) for layer in _PART_LAYERS)
        spec |= {"classes": list(shape_sets.PART_COUNTS), "parts": shape_sets.shapenet_parts()}
    data = {}
    if "point.context.0.weight" in tensors:
        data["channels"] = tensors["point.context.0.weight"].shape[1]
    return Weights(tensors, {"model": model, "data": data}, spec)
