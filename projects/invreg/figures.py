"""Pictures for the report and for --mode=inspect."""

from collections.abc import Mapping

import numpy as np

from core.data import Batch, augment
from core.reporting import Html, Tile, chart, thumbnail
from projects.invreg.evaluate import Trials

_ROC_POINTS = 200


def show(batch: Batch) -> list[Tile]:
    """Each uint8 face of a batch, with its identity's number."""
    faces = zip(batch["image"], batch["label"], strict=True)
    return [Tile(thumbnail(image), f"identity {label}") for image, label in faces]


def show_augmented(batch: Batch) -> list[Tile]:
    """The same for a batch as the backbone gets it, with values of −1 … 1."""
    return show(batch | {"image": augment.to_pixels(batch["image"], [0.5], [0.5])})


def roc_curves(groups: Mapping[str, Trials]) -> list[Html]:
    """A chart of each group's true accept rate against its false accept rate."""
    curves = {}
    for name, trials in groups.items():
        impostors = np.sort(trials.distances[~trials.same])
        # Thresholds that just accept 1 … all impostor pairs, evenly spaced on the logarithmic axis.
        counts = np.unique(np.geomspace(1, len(impostors), _ROC_POINTS).astype(int))
        thresholds = np.nextafter(impostors[counts - 1], np.inf)
        log_far = np.log10(trials.false_accept_rate(thresholds))
        tar = 100 * trials.true_accept_rate(thresholds)
        curves[name] = np.stack([log_far, tar], 1)
    return [chart("ROC: true accepts, in percent", curves, "log₁₀ of the false accept rate")]
