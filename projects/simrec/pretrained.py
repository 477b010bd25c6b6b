"""The pretrained networks that a config names, and the caching of the backbone's feature maps."""

import json
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, optim
from core.backbones import Description
from core.data import Batch, Spec
from core.data.augment import where_rows
from core.features import Features
from core.tree import Params
from projects.simrec.configs import is_upright

_MAP = "map_"


def image_network(config: ConfigDict, spec: Spec | None) -> Description | None:
    """That of `model.backbone`, unless it is one of the project's own."""
    name = config.model.backbone
    return backbones.describe_images(name, spec) if backbones.is_pretrained(name) else None


def text_network(config: ConfigDict, spec: Spec | None) -> Description | None:
    """That of `text.encoder`, if there is one."""
    return backbones.describe_text(config.text.encoder, spec) if config.text.encoder else None


def spec_entries(config: ConfigDict, spec: Spec | None) -> Spec:
    """What a run saves of them."""
    found = {
        config.model.backbone: image_network(config, spec),
        config.text.encoder: text_network(config, spec),
    }
    described = {name: description for name, description in found.items() if description}
    return {"backbones": described} if described else {}


def first_weights(config: ConfigDict, spec: Spec) -> Params:
    """Their pretrained tensors, under the model's names."""
    tensors: Params = {}
    for prefix, network in (("backbone", image_network), ("text.embedding", text_network)):
        if description := network(config, spec):
            tensors |= backbones.pretrained_tensors(description, prefix)
    return tensors


def features(config: ConfigDict, spec: Spec) -> Features:
    """The backbone's maps [B, views, C, h, w]. With `augment.flip`, the second view is the mirror image."""

    def compute(model: Any, batch: Batch) -> Batch:
        images = batch["image"] / 255
        # Only training examples have a "box", and only they are ever mirrored.
        views = [images, images.flip(-1)] if config.augment.flip and "box" in batch else [images]
        by_level = zip(*map(model.backbone, views), strict=True)
        return {f"{_MAP}{level}": torch.stack(maps, 1) for level, maps in enumerate(by_level)}

    own = [config.model[key] for key in ("backbone", "backbone_base", "backbone_depth")]
    view = [
        config.data.mean,
        config.data.std,
        config.data.image_size,
        is_upright(config),
        bool(config.augment.flip),
    ]
    disabled = [
        key for key in ("augment.multi_scale", "augment.scales", "augment.color_jitter") if config[key]
    ]
    settings = json.dumps([image_network(config, spec) or own, view], sort_keys=True)
    return Features(optim.matching("backbone.*"), compute, settings, tuple(disabled))


def cached_maps(batch: Batch, view: int = 0) -> list[Tensor]:
    """A batch's cached maps [B, C, h, w], from the finest. It is empty for a batch of images."""
    return [batch[name][:, view] for name in sorted(batch) if name.startswith(_MAP)]


def mirrored_maps(batch: Batch, chosen: Tensor) -> Batch:
    """The cached maps with one view left: that of the mirror image for the `chosen` [B] examples."""
    names = [name for name in batch if name.startswith(_MAP)]
    return {name: where_rows(chosen, batch[name][:, 1:], batch[name][:, :1]) for name in names}
