"""Weights to start from: ours, or those that were trained elsewhere."""

from pathlib import Path

from core.storage import Weights
from core.tree import Params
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
    blocks = [name.partition(".")[0] for name in backbone if name.endswith(".conv1.weight")]
    depths = tuple(blocks.count(f"layer{stage}") for stage in (1, 2, 3, 4))
    for name, (_, known_depths) in IRESNETS.items():
        if known_depths == depths:
            model["name"] = name
    if "fc.bias" in backbone:
        model["embedding_size"] = len(backbone["fc.bias"])

    identities = head["kernel"].shape[-1] if head else 0
    return Weights(tensors, {"model": model}, FaceSpec(identities=identities))


def without_foreign_head(roster: str | None, weights: Weights) -> Params:
    """The tensors to start from. A head for other people is of no use, even if there are as many."""
    is_own = weights.spec.get("roster") in (None, roster)
    return {name: x for name, x in weights.tensors.items() if is_own or not name.startswith("head.")}
