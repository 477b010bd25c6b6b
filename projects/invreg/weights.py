"""Imports weights that were trained elsewhere."""

from pathlib import Path

from core.storage import Weights
from projects.invreg.data.spec import FaceSpec
from projects.invreg.model.iresnet import IRESNETS
from third_party import insightface


def import_weights(path: Path) -> Weights:
    """Reads a backbone of arcface_torch or of upstream, with upstream's head if the file has it."""
    backbone, head = insightface.read_checkpoint(path)
    tensors = {f"backbone.{name}": tensor for name, tensor in backbone.items()}
    tensors |= {f"head.{name}": tensor for name, tensor in head.items()}

    # What the tensors tell of the config's model section.
    model: dict[str, str | int] = {}
    depths = insightface.stage_depths(backbone)
    for name, size in IRESNETS.items():
        if size.depths == depths:
            model["name"] = name
    if "fc.bias" in backbone:
        model["embedding_size"] = len(backbone["fc.bias"])

    identities = head["kernel"].shape[-1] if head else 0
    return Weights(tensors, {"model": model}, FaceSpec(identities=identities))
