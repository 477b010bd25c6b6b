"""`train.cache_features` for a classifier: its features are the input of its output layer."""

import json

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import optim, rng
from core.data import Batch, Spec
from core.data.augment import where_rows
from core.features import Features
from core.inference import inputs_of
from core.nn import channels_last
from projects.classification.preprocessing import Preprocessing

_NEED_IMAGES = ("crop", "erase", "mixup", "cutmix", "rand_ops")


def cached_features(config: ConfigDict, spec: Spec, pipeline: Preprocessing, head: str) -> Features:
    """ "features" [B, views, D] of the evaluation view and, if anything is flipped, of its mirror image."""
    mirrors = bool(config.augment.flip or config.eval.flip)

    def compute(model: nn.Module, batch: Batch) -> Batch:
        images = pipeline.normalize(batch["image"])
        with inputs_of(model, head) as views:
            for view in (images, images.flip(-1)) if mirrors else (images,):
                model(channels_last(view))
        return {"features": torch.stack(views, 1)}

    network = spec.get("backbones") or {key: x for key, x in config.model.items() if "drop" not in key}
    view = [pipeline.size, pipeline.eval_size, pipeline.view, pipeline.mean, pipeline.std, spec["channels"]]
    return Features(
        frozen=optim.other_than(optim.matching(f"{head}.*")),
        compute=compute,
        settings=json.dumps([network, view, mirrors], sort_keys=True),
        disabled=tuple(f"augment.{key}" for key in _NEED_IMAGES if config.augment[key])
        + ("model.dropout",) * bool(config.model.dropout),
    )


def training_view(features: Tensor, keys: Tensor, flip: float) -> Tensor:
    """[B, D]: each example's features, which are its mirror image's with the probability `flip`."""
    if not flip:
        return features[:, 0]
    return where_rows(rng.bernoulli(rng.fold(keys, "flip"), flip), features[:, 1], features[:, 0])
