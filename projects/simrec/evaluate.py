"""Scores a split. Every metric is a mean over sentences, in percent and in the images' own pixels."""

import collections

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data import Batch, Data
from core.data.images import encode_png
from core.distributed import gather_objects
from core.features import uncached
from core.inference import Runner
from core.reporting import Tile, gallery
from core.task import Evaluation
from projects.simrec.data import feature_cache
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.data.sources import Scenes
from projects.simrec.model import Grounder
from projects.simrec.model.boxes import iou
from projects.simrec.predict import pictures
from projects.simrec.predict.decoding import in_image, on_canvas

PRECISIONS = range(50, 100, 5)
"""The levels X of Precision@X, in percent."""
_CORRECT_IOU = 0.5
_EPS = 1e-10
_SAMPLE_COUNT = 8
_SAMPLE_SIDE = 256


def mask_scores(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """The "mask_iou" of two boolean masks [H, W], and as "precision<X>" 1 if it exceeds X%, else 0."""
    intersection = int((predicted & true).sum())
    union = int((predicted | true).sum())
    mask_iou = (intersection + _EPS) / (union + _EPS)
    precisions = {f"precision{level}": float(mask_iou > level / 100) for level in PRECISIONS}
    return {"mask_iou": mask_iou} | precisions


def box_accuracy(predicted: Tensor, true: list[float]) -> float:
    """Acc@0.5 of one prediction's corners: 1 if their IoU with the true ones exceeds 0.5, else 0."""
    return float(iou(predicted, torch.tensor(true)) > _CORRECT_IOU)


def evaluate(config: ConfigDict, runner: Runner, data: Data, split: str) -> Evaluation:
    """A split's metrics and its "count" of sentences, and pictures of the predictions on its first images.

    With `eval.shuffled` it also reports "shuffled_accuracy", for which each object gets another object's
    sentence. That shows how much of the accuracy needs no words.
    """
    source = uncached(data.splits[split])
    assert isinstance(source, Scenes)
    asnls, threshold = config.eval.asnls, config.eval.mask_threshold
    phrasings = ("tokens", "shuffled_tokens") if config.eval.shuffled else ("tokens",)

    def ground(model: Grounder, batch: Batch) -> dict[str, tuple[Tensor, ...]]:
        """Finds every sentence's object, with one pass of the backbone for each image."""
        image_maps = feature_cache.cached_maps(batch) or model.backbone(batch["image"] / 255)
        sentence_maps = [maps[batch["image_row"]] for maps in image_maps]
        return {name: on_canvas(model.ground(sentence_maps, batch[name]), asnls) for name in phrasings}

    totals: dict[str, float] = collections.defaultdict(float)
    count = 0
    samples: dict[str, Tile] = {}
    for batch, found in runner.map(ground, data.splits[split]):
        for row, image_row in enumerate(batch["image_row"].tolist()):
            referent = source.referents[int(batch["referent"][row])]
            height, width = batch["size"][image_row].tolist()
            letterbox = Letterbox(height, width, source.side)
            box, _, mask = in_image(found["tokens"], row, letterbox, threshold)
            truth = referent.corners_in(height, width)
            scores = {"accuracy": box_accuracy(box, truth)}
            if mask is not None:
                scores |= mask_scores(mask, referent.read_mask(height, width))
                scores["inconsistency"] = float(scores["accuracy"] != (scores["mask_iou"] >= _CORRECT_IOU))
            if "shuffled_tokens" in found:
                shuffled = in_image(found["shuffled_tokens"][:1], row, letterbox, threshold)
                scores["shuffled_accuracy"] = box_accuracy(shuffled.box, truth)

            # Padding has weight 0. It is scored all the same, so that every rank has every metric to sum.
            weight = int(batch["weight"][image_row])
            count += weight
            for name, score in scores.items():
                totals[name] += weight * score
            if len(samples) < _SAMPLE_COUNT and referent.image not in samples:
                pixels = pictures.draw(source.picture(referent), box.tolist(), mask, truth, _SAMPLE_SIDE)
                samples[referent.image] = Tile(pixels, referent.sentences[0])  # An image's first row.

    counts, totals_by_rank = zip(*gather_objects((count, dict(totals))), strict=True)
    means = {name: 100 * (sum(x[name] for x in totals_by_rank) / sum(counts)) for name in totals}
    tiles = list(samples.values())
    title = f"Predictions on {split} in magenta, and true boxes in white"
    return Evaluation(
        metrics=means | {"count": sum(counts)},
        files={"samples.png": encode_png(pictures.sheet(tiles))},
        figures={"samples": lambda: [gallery(title, tiles)]},
    )
