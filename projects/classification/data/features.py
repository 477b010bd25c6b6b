"""`train.cache_features` for a classifier. Its features are the input of its output layer, the head."""

import json

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import optim, rng
from core.data import Batch
from core.data.augment import where_rows
from core.features import Features
from core.inference import inputs_of
from core.nn import channels_last
from projects.classification.data.preprocessing import Preprocessing
from projects.classification.data.spec import ImageSpec

_AUGMENTATIONS_OF_PIXELS = ("crop", "erase", "mixup", "cutmix", "rand_ops")


def cached_features(config: ConfigDict, spec: ImageSpec, pipeline: Preprocessing, head: str) -> Features:
    """Caches "features" [B, views, D]: the centre crop's and, if anything flips, its mirror image's."""
    with_mirror = bool(config.augment.flip or config.eval.flip)

    def compute(model: nn.Module, batch: Batch) -> Batch:
        images = pipeline.normalize(batch["image"])
        with inputs_of(model, head) as views:
            model(channels_last(images))
            if with_mirror:
                model(channels_last(images.flip(-1)))
        return {"features": torch.stack(views, 1)}

    # Dropout and drop-path are off while features are computed, so they are no part of the cache's key.
    architecture = spec.get("backbones") or {key: x for key, x in config.model.items() if "drop" not in key}
    preprocessing = [pipeline.size, pipeline.eval_size, pipeline.view, pipeline.mean, pipeline.std]
    reading = [repr(pipeline.scale), pipeline.squeeze]
    settings = [architecture, [*preprocessing, spec["channels"]], reading, with_mirror]
    needs_images = [*(f"augment.{key}" for key in _AUGMENTATIONS_OF_PIXELS), "model.dropout"]
    return Features(
        frozen=optim.other_than(optim.matching(f"{head}.*")),
        compute=compute,
        settings=json.dumps(settings, sort_keys=True),
        disabled=tuple(key for key in needs_images if config[key]),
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
