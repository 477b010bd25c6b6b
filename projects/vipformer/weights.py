"""Imports upstream's checkpoints: those of pretraining, of classification and of part segmentation."""

import logging
from pathlib import Path

from core.data.folders import files_in, numbered
from core.errors import UserError
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from projects.vipformer.data.spec import ShapeSpec
from third_party import shape_sets, vipformer

_log = logging.getLogger(__name__)
_FILE_NAMES = ("pc_model_best.pth", "model_best.pth", "*.pth")
"""In order of preference. Pretraining writes the first, and both kinds of fine-tuning the second."""
_HEADS = ("classifier.", "parts.")
_CLASSIFIER_BIAS = "classifier.8.bias"
_PART_BIASES = ("parts.spread2.bias", "parts.fc1.bias", "parts.fc2.bias")
"""Those of the layers whose sizes are `model.part_widths`."""
_PUBLISHED_HEADS = {256: 4, 384: 6}
"""The number of attention heads at each published width. The files do not record it."""


def import_weights(path: Path) -> Weights:
    """Reads a point encoder's file, or the folder with it, and the image encoder's if that lies beside it."""
    if path.is_dir():
        path = _file_in(path)
    point = as_state_dict(load_torch(path), path)
    if vipformer.is_image_encoder(point):
        raise UserError(f"{path} holds the image encoder. Give the point encoder's file, pc_model_best.pth.")
    image = {}
    image_path = path.with_name(path.name.replace("pc_", "img_", 1))
    if image_path != path and image_path.exists():
        image = as_state_dict(load_torch(image_path), image_path)

    later_cross = vipformer.has_later_cross(point)
    weights = convert(point, image, later_cross=later_cross)
    unrecorded = ["model.groups", "model.group_size"]
    if "heads" not in weights.config["model"]:
        unrecorded.append("model.heads")
    if "parts" in weights.spec:
        unrecorded.append("model.taps")
    _log.info("%s does not record %s. They must be as in its training.", path, ", ".join(unrecorded))
    if later_cross:  # The file does not tell how often it ran, and 0 is refused unless a flag replaces it.
        _log.warning("%s has a second cross layer. Set model.cross_layers as it was in training.", path)
        weights.config["model"]["cross_layers"] = 0
    return weights


def _file_in(folder: Path) -> Path:
    for pattern in _FILE_NAMES:
        files = files_in(folder, pattern)
        if len(files) == 1:
            return files[0]
    raise UserError(f"{folder} has neither pc_model_best.pth nor model_best.pth. Give the file itself.")


def convert(point: Params, image: Params, *, later_cross: bool = False) -> Weights:
    """Upstream's state dicts as weights, with as much of the config and the spec as their shapes tell.

    Args:
        point: That of the point encoder, with any head. A head makes the projection and `image` unused.
        image: That of the image encoder, or an empty one.
        later_cross: Whether to keep the second cross layer.
    """
    tensors = {}
    for name, tensor in vipformer.rename(point, later_cross=later_cross).items():
        tensors[name if name.startswith(_HEADS) else f"point.{name}"] = tensor
    if any(name.startswith(_HEADS) for name in tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if ".projection." not in name}
    else:
        for name, tensor in vipformer.rename(image, later_cross=later_cross).items():
            tensors[f"image.{name}"] = tensor

    spec = ShapeSpec(images=bool(image))
    config = {"model": _architecture(tensors), "data": {}}
    if _CLASSIFIER_BIAS in tensors:
        spec["classes"] = numbered(len(tensors[_CLASSIFIER_BIAS]))
    if all(name in tensors for name in _PART_BIASES):
        config["model"]["part_widths"] = tuple(len(tensors[name]) for name in _PART_BIASES)
        spec["classes"] = list(shape_sets.PART_COUNTS)
        spec["parts"] = shape_sets.shapenet_parts()
    if "point.context.0.weight" in tensors:
        config["data"]["channels"] = tensors["point.context.0.weight"].shape[1]
    return Weights(tensors, config, spec)


def _architecture(tensors: Params) -> dict[str, object]:
    """The keys of the `model` section that follow from the point encoder's tensors."""
    model: dict[str, object] = {"centring": "first3", "patch_width": 128}
    mlp_weight = tensors.get("point.trunk.cross.mlp.fc1.weight")
    if mlp_weight is None:
        return model
    hidden, width = mlp_weight.shape
    self_attentions = [name for name in tensors if name.startswith("point.") and name.endswith("qkv.weight")]
    model |= {"width": width, "mlp_ratio": hidden // width, "layers": len(self_attentions)}
    if width in _PUBLISHED_HEADS:
        model["heads"] = _PUBLISHED_HEADS[width]
    return model
