"""Imports weights that were trained elsewhere."""

from pathlib import Path

from core.storage import Weights
from projects.invreg.iresnet import IRESNETS
from third_party import insightface


def import_weights(path: Path) -> Weights:
    """Reads a backbone of arcface_torch or of upstream, with upstream's head if the file has it."""
    backbone, head = insightface.read_checkpoint(path)
    names = {depths: name for name, (_, depths) in IRESNETS.items()}
    depths = insightface.stage_depths(backbone)
    model: dict[str, str | int] = {"name": names[depths]} if depths in names else {}
    if "fc.bias" in backbone:
        model["embedding_size"] = len(backbone["fc.bias"])
    tensors = {f"backbone.{name}": x for name, x in backbone.items()} | {
        f"head.{n}": x for n, x in head.items()
    }
    return Weights(tensors, {"model": model}, {"identities": head["kernel"].shape[-1] if head else 0})
