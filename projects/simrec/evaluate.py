"""Scores a split. Every metric is a mean over sentences, in percent and in the images' own pixels."""

import collections
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from core import metrics
from core.data import Batch, Data
from core.data.images import encode_png
from core.features import uncached
from core.inference import Runner
from core.metrics import Term
from core.reporting import Tile, gallery
from core.task import Evaluation
from projects.simrec.data import feature_cache
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.data.referents import Referent
from projects.simrec.data.sources import Scenes
from projects.simrec.model import Grounder
from projects.simrec.model.boxes import iou
from projects.simrec.predict import pictures
from projects.simrec.predict.decoding import Decoder, Prediction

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


def box_accuracy(predicted: Tensor, referent: Referent, letterbox: Letterbox) -> float:
    """Acc@0.5 of one prediction's corners: 1 if their IoU with the true box exceeds 0.5, else 0."""
    true = torch.tensor(referent.corners_in(letterbox.height, letterbox.width))
    return float(iou(predicted, true) > _CORRECT_IOU)


def sentence_scores(prediction: Prediction, referent: Referent, letterbox: Letterbox) -> dict[str, float]:
    """One sentence's scores, each in 0 … 1."""
    scores = {"accuracy": box_accuracy(prediction.box, referent, letterbox)}
    if prediction.mask is not None:
        scores |= mask_scores(prediction.mask, referent.read_mask(letterbox.height, letterbox.width))
        is_box_right = scores["accuracy"] == 1
        is_mask_right = scores["mask_iou"] >= _CORRECT_IOU
        scores["inconsistency"] = float(is_box_right != is_mask_right)
    return scores


def _means_over_ranks(totals: Mapping[str, float], count: int) -> dict[str, float]:
    """The percentages over all processes' sentences, and their "count"."""
    size = torch.tensor(count, dtype=torch.float64)
    terms = {name: Term(torch.tensor(total, dtype=torch.float64), size) for name, total in totals.items()}
    terms = metrics.sum_terms_over_ranks(terms)
    means = {name: 100 * float(term.mean()) for name, term in terms.items()}
    return means | {"count": int(terms["accuracy"].size)}


def _ground_sentences(
    model: Grounder, batch: Batch, *, decoder: Decoder, side: int, shuffled: bool
) -> dict[str, tuple[Tensor, ...]]:
    """`Decoder.on_canvas` for the batch's "tokens" and any "shuffled_tokens", with one backbone pass.

    The batch has B images and, for all of them together, S sentences [S, L]. "image_row" [S] says which
    image each sentence is about.
    """
    image_maps = feature_cache.cached_maps(batch) or model.backbone(batch["image"] / 255)
    sentence_maps = [maps[batch["image_row"]] for maps in image_maps]
    names = ("tokens", "shuffled_tokens") if shuffled else ("tokens",)
    return {name: decoder.on_canvas(model.ground(sentence_maps, batch[name], (side, side))) for name in names}


def _sample(source: Scenes, referent: Referent, sentence: int, prediction: Prediction) -> Tile:
    image = source.picture(referent)
    truth = referent.corners_in(image.shape[1], image.shape[2])
    pixels = pictures.draw(image, prediction.box.tolist(), prediction.mask, truth, side=_SAMPLE_SIDE)
    return Tile(pixels, referent.sentences[sentence])


def evaluate(runner: Runner, data: Data, split: str, *, decoder: Decoder, shuffled: bool) -> Evaluation:
    """A split's metrics, and pictures of the predictions on its first few images.

    Args:
        shuffled: Also reports "shuffled_accuracy", for which each object gets another object's sentence. It
            shows how much of the accuracy needs no words.
    """
    source = uncached(data.splits[split])
    assert isinstance(source, Scenes)
    side = source.options.side
    ground = functools.partial(_ground_sentences, decoder=decoder, side=side, shuffled=shuffled)

    totals: dict[str, float] = collections.defaultdict(float)
    count = 0
    samples: dict[str, Tile] = {}
    for batch, found in runner.map(ground, data.splits[split]):
        for row, image_row in enumerate(batch["image_row"].tolist()):
            referent = source.referents[int(batch["referent"][row])]
            height, width = batch["size"][image_row].tolist()
            letterbox = Letterbox.fitting(height, width, side)
            prediction = decoder.in_image(found["tokens"], row, letterbox)
            scores = sentence_scores(prediction, referent, letterbox)
            if shuffled:
                shuffled_boxes = found["shuffled_tokens"][:1]
                shuffled_box = decoder.in_image(shuffled_boxes, row, letterbox).box
                scores["shuffled_accuracy"] = box_accuracy(shuffled_box, referent, letterbox)

            # Padding has weight 0. It is scored all the same, so that every rank has every metric to sum.
            weight = int(batch["weight"][image_row])
            count += weight
            for name, score in scores.items():
                totals[name] += weight * score
            if len(samples) < _SAMPLE_COUNT and referent.image not in samples:
                samples[referent.image] = _sample(source, referent, int(batch["sentence"][row]), prediction)

    tiles = list(samples.values())
    sheet = pictures.sheet([pictures.captioned(tile.pixels, tile.caption) for tile in tiles])
    title = f"Predictions on {split} in magenta, and true boxes in white"
    return Evaluation(
        metrics=_means_over_ranks(totals, count),
        files={"samples.png": encode_png(sheet)},
        figures={"samples": lambda: [gallery(title, tiles)]},
    )
