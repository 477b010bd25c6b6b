"""Pictures of examples, for reports and --mode=inspect."""

from collections.abc import Sequence

from core.data import Batch, augment
from core.reporting import Tile, thumbnail
from projects.classification.preprocessing import Preprocessing


def show(classes: Sequence[str], batch: Batch) -> list[Tile]:
    """Each uint8 image of a batch, captioned with its class or classes."""
    tiles = []
    for image, label in zip(batch["image"], batch["label"], strict=True):
        indices = label.nonzero()[:, 0].tolist() if label.ndim else [int(label)]
        tiles.append(Tile(thumbnail(image), ", ".join(classes[index] for index in indices)))
    return tiles


def show_augmented(classes: Sequence[str], pipeline: Preprocessing, batch: Batch) -> list[Tile]:
    """The same for normalised images, as the model gets them."""
    return show(classes, batch | {"image": augment.to_pixels(batch["image"], pipeline.mean, pipeline.std)})
