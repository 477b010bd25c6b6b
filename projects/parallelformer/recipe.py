"""The optimiser and the learning-rate schedule, which all stages share."""

from ml_collections import ConfigDict

from core import optim
from core.tree import Params

_BASE_BATCH_SIZE = 256


def peak_rate(config: ConfigDict) -> float:
    """`optim.lr` or, if `optim.base_lr` is set, that times the examples in an update, over 256."""
    if not config.optim.base_lr:
        return config.optim.lr
    return config.optim.base_lr * config.train.batch_size * config.train.accumulate / _BASE_BATCH_SIZE


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """A linear warm-up from 0, then half a cosine down to `optim.min_lr`, both by the fractional epoch."""
    warmup_epochs = config.optim.warmup_epochs
    return optim.named_schedule(
        "cosine",
        config.train.epochs,
        "epoch",
        warmup=optim.Warmup(warmup_epochs, "epoch"),
        start=warmup_epochs,
        floor=min(config.optim.min_lr, peak_rate(config)),
    )


def decayed(params: Params) -> list[str]:
    """The parameters that get weight decay: those of two or more axes, embeddings included."""
    return [name for name, param in params.items() if param.ndim > 1]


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
    """AdamW, or SGD with momentum 0.9, with layer decay if it is set."""
    options = config.optim
    multipliers = None
    if options.layer_decay != 1:
        multipliers = layer_decay(config.model.depth, options.layer_decay)
    return optim.named_optimizer(
        options.name,
        peak_rate(config),
        rate_schedule(config),
        momentum=0.9,
        betas=(0.9, options.beta2),
        weight_decay=options.weight_decay,
        decayed=decayed,
        multipliers=multipliers,
    )
