"""The optimiser of each stage."""

import functools
import re

from ml_collections import ConfigDict

from core import optim
from core.optim import schedules
from core.tree import Params


def peak_rate(config: ConfigDict) -> float:
    """optim.lr or, if a base rate is given, that times the examples in an update over 256."""
    return config.optim.base_lr * config.train.batch_size * config.train.accumulate / 256 or config.optim.lr


def rate_schedule(config: ConfigDict) -> optim.Schedule:
    """A linear warm-up from 0, then half a cosine down to optim.min_lr, both by the fractional epoch."""
    warmup, floor = config.optim.warmup_epochs, min(config.optim.min_lr, peak_rate(config))
    decay = schedules.cosine(config.train.epochs, "epoch", start=warmup, floor=floor)
    return schedules.compose(decay, schedules.warmup(warmup, "epoch"))


def decayed(params: Params) -> list[str]:
    """Tensors of two or more axes, embeddings included."""
    return [name for name, param in params.items() if param.ndim > 1]


def layer_multipliers(params: Params, depth: int, decay: float) -> dict[str, float]:
    """decay^(L + 1 − layer), where embeddings are layer 0, block i is layer i + 1, and the rest is L + 1."""

    def layer(name: str) -> int:
        if block := re.match(r"encoder\.blocks\.(\d+)\.", name):
            return int(block[1]) + 1
        return 0 if name.startswith(("encoder.embed.", "encoder.places.")) else depth + 1

    return {name: decay ** (depth + 1 - layer(name)) for name in params}


def optimizer(config: ConfigDict) -> optim.Transform:
    """AdamW or SGD with momentum 0.9, with layer decay if it is set."""
    options, rate = config.optim, (peak_rate(config), rate_schedule(config))
    if options.name == "sgd":
        chosen = optim.sgd(*rate, momentum=0.9, weight_decay=options.weight_decay, decayed=decayed)
    else:
        chosen = optim.adamw(
            *rate, betas=(0.9, options.beta2), weight_decay=options.weight_decay, decayed=decayed
        )
    if options.layer_decay == 1:
        return chosen
    multipliers = functools.partial(layer_multipliers, depth=config.model.depth, decay=options.layer_decay)
    return optim.chain(chosen, optim.scale_by_name(multipliers))
