"""A trained classifier's logits, and the pictures of its examples. `core.classify` has the metrics."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from core.data import Batch
from core.nn import channels_last
from core.reporting import Tile, thumbnail
from projects.classification.data.features import head_logits
from projects.classification.data.preprocessing import Preprocessing


def logits(pipeline: Preprocessing, head: str, model: nn.Module, batch: Batch) -> Tensor:
    """The logits [B, classes] of a batch as a source read it for evaluation, or of its cached features."""
    if "features" in batch:
        views = 2 if pipeline.eval_flip else 1
        per_view = [head_logits(model, head, batch["features"][:, view]) for view in range(views)]
        return torch.stack(per_view).mean(0)
    return forward(pipeline.eval_flip, model, channels_last(pipeline.normalize(batch["image"])))


def forward(with_mirror: bool, model: nn.Module, images: Tensor) -> Tensor:
    """The logits of normalised images, or their mean with those of the mirror images."""
    if with_mirror:
        return (model(images) + model(images.flip(-1))) / 2
    return model(images)


def show(classes: Sequence[str], batch: Batch) -> list[Tile]:
    """Each image of a batch, captioned with its class or classes. Of many bands, the first three show."""
    tiles = []
    for image, label in zip(batch["image"], batch["label"], strict=True):
        indices = label.nonzero()[:, 0].tolist() if label.ndim else [int(label)]
        pixels = image[: 3 if len(image) >= 3 else 1].float().round().clamp(0, 255).byte()
        tiles.append(Tile(thumbnail(pixels), ", ".join(classes[index] for index in indices)))
    return tiles
