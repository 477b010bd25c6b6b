"""Pictures of examples, for reports and --mode=inspect."""

from collections.abc import Sequence

from core.data import Batch, augment
from core.reporting import Tile, thumbnail
from projects.classification.data.preprocessing import Preprocessing


def show(classes: Sequence[str], batch: Batch) -> list[Tile]:
    """Each image of a batch, captioned with its class or classes. Of many bands, the first three show."""
    tiles = []
    for image, label in zip(batch["image"], batch["label"], strict=True):
        indices = label.nonzero()[:, 0].tolist() if label.ndim else [int(label)]
        pixels = image[: 3 if len(image) >= 3 else 1].float().round().clamp(0, 255).byte()
        tiles.append(Tile(thumbnail(pixels), ", ".join(classes[index] for index in indices)))
    return tiles


def show_augmented(classes: Sequence[str], pipeline: Preprocessing, batch: Batch) -> list[Tile]:
    """The same for normalised images, as the model gets them."""
    return show(classes, batch | {"image": augment.to_pixels(batch["image"], pipeline.mean, pipeline.std)})
