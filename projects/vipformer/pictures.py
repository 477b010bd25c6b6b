"""The report's figures of a pretrained encoder."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from core.data import Source
from core.data.images import resize
from core.reporting import Html, Tile, chart, dots, gallery

_MAPPED_CLASSES, _QUERIES, _MATCHES, _SIDE = 12, 6, 3, 128


def embedding_map(split: str, features: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> Html:
    """The largest classes' features [n, 2D], standardised, along their first two principal components."""
    largest = [
        label
        for label in np.argsort(-np.bincount(labels), kind="stable")[:_MAPPED_CLASSES]
        if label in labels
    ]
    scaled = np.nan_to_num((features - features.mean(0)) / (features.std(0) + 1e-6))
    places = scaled @ np.linalg.eigh(scaled.T @ scaled)[1][:, [-1, -2]]
    series = {classes[label]: places[labels == label] for label in largest}
    return chart(f"Features of {split}", series, "first two principal components", lines=False)


def retrievals(source: Source, clouds: Tensor, images: Tensor) -> Html:
    """Evenly spaced clouds, each beside the renderings whose projections [n, D] are nearest."""
    tiles = []
    for row in range(0, len(clouds), -(-len(clouds) // _QUERIES)):
        order = (normalize(images) @ clouds[row]).argsort(descending=True).numpy()
        batch = source.read(np.array([row, *order[:_MATCHES]]), None)
        matches = resize(batch["image"][1:], _SIDE, _SIDE).permute(0, 2, 3, 1).numpy()
        strip = np.hstack([dots(batch["points"][0, :, :3], _SIDE)[:, :, None].repeat(3, 2), *matches])
        tiles.append(Tile(strip, f"Its own rendering ranks {order.tolist().index(row) + 1} of {len(order)}."))
    return gallery("Clouds, and their nearest renderings", tiles)
