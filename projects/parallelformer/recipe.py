"""The optimiser, which all stages share."""

import functools

from ml_collections import ConfigDict

from core import optim
from core.config import Optimization


def layer_decay(depth: int, decay: float) -> optim.Multipliers:
    """Layer-wise rate decay for an encoder of `depth` blocks.

    The embeddings are layer 0, block i is layer i + 1, and everything else is layer depth + 1. A layer's rate
    is multiplied by decay^(depth + 1 − layer).
    """
    embeddings = ["encoder.embed.*", "encoder.places.*"]
    blocks = [[f"encoder.blocks.{index}.*"] for index in range(depth)]
    # It is not strict, since the encoder may be frozen.
    return optim.layer_decay([embeddings, *blocks], decay, strict=False, include_head=True)


def optimizer(config: ConfigDict) -> optim.Transform:
    """That of the `optim` section, with layer decay by the encoder's blocks."""
    return Optimization.from_config(config).optimizer(functools.partial(layer_decay, config.model.depth))
