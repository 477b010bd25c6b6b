"""`train.cache_features`: batches that hold a frozen backbone's feature maps in place of images.

The maps of level i are the batch's entry "map_<i>", of shape [B, views, C, h, w]. View 0 is the image. With
`augment.flip`, training examples have its mirror image as view 1.
"""

import json

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import optim
from core.backbones import Description
from core.data import Batch
from core.data.augment import where_rows
from core.features import Features
from projects.simrec.configs import is_upright
from projects.simrec.model import Grounder

_PREFIX = "map_"
_AUGMENTATIONS_OF_PIXELS = ("augment.multi_scale", "augment.scales", "augment.color_jitter")


def features(config: ConfigDict, image_network: Description | None) -> Features | None:
    """With `train.cache_features`, tells the core how to compute the maps, and what they depend on."""
    if not config.train.cache_features:
        return None
    flips = bool(config.augment.flip)

    def compute(model: Grounder, batch: Batch) -> Batch:
        images = batch["image"] / 255
        is_for_training = "box" in batch
        views = [images, images.flip(-1)] if flips and is_for_training else [images]
        maps_by_level = zip(*map(model.backbone, views), strict=True)
        return {f"{_PREFIX}{level}": torch.stack(maps, 1) for level, maps in enumerate(maps_by_level)}

    own_backbone = [config.model.backbone, config.model.backbone_base, config.model.backbone_depth]
    preprocessing = [config.data.mean, config.data.std, config.data.image_size, is_upright(config), flips]
    return Features(
        frozen=optim.matching("backbone.*"),
        compute=compute,
        settings=json.dumps([image_network or own_backbone, preprocessing], sort_keys=True),
        disabled=tuple(key for key in _AUGMENTATIONS_OF_PIXELS if config[key]),
    )


def _map_names(batch: Batch) -> list[str]:
    return sorted(name for name in batch if name.startswith(_PREFIX))


def cached_maps(batch: Batch) -> list[Tensor]:
    """View 0 of a batch's maps, each [B, C, h, w], the finest first. It is empty for a batch of images."""
    return [batch[name][:, 0] for name in _map_names(batch)]


def select_views(batch: Batch, is_flipped: Tensor) -> Batch:
    """The batch's maps with a single view: that of the mirror image where `is_flipped` [B] holds."""
    return {x: where_rows(is_flipped, batch[x][:, 1:], batch[x][:, :1]) for x in _map_names(batch)}
