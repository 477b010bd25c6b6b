"""Imports upstream's checkpoints."""

from pathlib import Path
from typing import Any

from core.data.folders import numbered
from core.errors import UserError
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from third_party import vipformer

_PUBLISHED_HEADS = {256: 4, 384: 6}


def import_weights(path: Path) -> Weights:
    """Reads a point encoder's file, or the folder with it, and the image encoder's if that lies beside it."""
    if path.is_dir():
        path = path / "pc_model_best.pth"
    point = as_state_dict(load_torch(path), path)
    if vipformer.is_image_encoder(point):
        raise UserError(f"{path} holds the image encoder. Give the point encoder's file, pc_model_best.pth.")
    twin = path.with_name(path.name.replace("pc_", "img_", 1))
    return convert(point, as_state_dict(load_torch(twin), twin) if twin != path and twin.exists() else {})


def convert(point: Params, image: Params) -> Weights:
    """Upstream's state dicts as weights. A fine-tuned model keeps nothing that only pretraining uses."""
    tensors = {f"point.{name}": x for name, x in vipformer.rename(point).items()}
    spec: dict[str, Any] = {"images": bool(image)}
    if "point.classifier.8.bias" in tensors:
        tensors = {
            n.replace("point.classifier", "classifier"): x
            for n, x in tensors.items()
            if ".projection." not in n
        }
        spec["classes"] = numbered(len(tensors["classifier.8.bias"]))
    else:
        tensors |= {f"image.{name}": x for name, x in vipformer.rename(image).items()}

    model: dict[str, Any] = {"centring": "first3", "patch_width": 128}
    if (matrix := tensors.get("point.trunk.cross.mlp.fc1.weight")) is not None:
        hidden, width = matrix.shape
        layers = sum(name.startswith("point.") and name.endswith("qkv.weight") for name in tensors)
        model |= {"width": width, "mlp_ratio": hidden // width, "layers": layers}
        model |= {"heads": _PUBLISHED_HEADS[width]} if width in _PUBLISHED_HEADS else {}
    return Weights(tensors, {"model": model}, spec)
