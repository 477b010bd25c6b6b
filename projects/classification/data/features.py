"""`train.cache_features` for a classifier. Its features are the input of its output layer, the head."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from core import optim, rng
from core.data import Batch
from core.data.augment import where_rows
from core.features import Features
from core.inference import inputs_of
from core.nn import channels_last
from projects.classification.data.preprocessing import Preprocessing


def cached_features(
    architecture: Mapping[str, object],
    channels: int,
    pipeline: Preprocessing,
    head: str,
    disabled: tuple[str, ...],
) -> Features:
    """Caches "features" [B, views, D]: the centre crop's and, if anything flips, its mirror image's.

    Args:
        architecture: JSON values that identify the network below the head.
        disabled: The config's keys that have no effect on cached features, for the log.
    """
    with_mirror = bool(pipeline.flip or pipeline.eval_flip)

    def compute(model: nn.Module, batch: Batch) -> Batch:
        images = pipeline.normalize(batch["image"])
        with inputs_of(model, head) as views:
            model(channels_last(images))
            if with_mirror:
                model(channels_last(images.flip(-1)))
        return {"features": torch.stack(views, 1)}

    preprocessing = [pipeline.size, pipeline.eval_size, pipeline.view, pipeline.mean, pipeline.std, channels]
    reading = [repr(pipeline.scale), pipeline.squeeze]
    return Features(
        frozen=optim.other_than(optim.matching(f"{head}.*")),
        compute=compute,
        settings=json.dumps([architecture, preprocessing, reading, with_mirror], sort_keys=True),
        disabled=disabled,
    )


def random_flip(features: Tensor, keys: Tensor, probability: float) -> Tensor:
    """[B, D] from cached features [B, views, D]: the mirror image's with this probability, by keys [B]."""
    if not probability:
        return features[:, 0]
    is_flipped = rng.bernoulli(rng.fold(keys, "flip"), probability)
    return where_rows(is_flipped, features[:, 1], features[:, 0])


def head_logits(model: nn.Module, head: str, features: Tensor) -> Tensor:
    """The logits [B, classes] of one view's features [B, D]."""
    return model.get_submodule(head)(features).flatten(1)
