"""Boxes and masks in an image's own pixels, and what evaluation and prediction make of them."""

import collections
import hashlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import metrics, rng
from core.data import Batch, Data, Spec, read_each
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image, encode_png, image_size
from core.data.packed import origin
from core.errors import UserError
from core.features import uncached
from core.inference import Runner, inputs_of, shared_out
from core.metrics import Term
from core.paths import user_path
from core.reporting import Tile, gallery
from core.storage import replacing
from core.task import Export
from projects.simrec import pictures, pretrained
from projects.simrec.boxes import corners, iou
from projects.simrec.configs import is_upright
from projects.simrec.data import scan_vocabulary
from projects.simrec.data.referents import Referent
from projects.simrec.data.sources import Scenes
from projects.simrec.letterbox import Letterbox
from projects.simrec.models import Outputs
from projects.simrec.text import Tokenizer, tokenizer_for, words_of

_log = logging.getLogger(__name__)
PRECISIONS = range(50, 100, 5)
_SAMPLES = 8


def suppress(probabilities: Tensor, boxes: Tensor, kind: str) -> Tensor:
    """ASNLS: reweights masks [B, H, W] by corners and score p [B, 5]. A box includes both its ends.

    "adaptive" multiplies by 2 − p inside and p outside, "hard" by 1 and 0, and "off" changes nothing.
    """
    if kind == "off":
        return probabilities
    y, x = (torch.arange(size, device=boxes.device) for size in probabilities.shape[1:])
    left, top, right, bottom = boxes[:, :4, None, None].clamp(min=0).floor().unbind(1)
    score = boxes[:, 4, None, None]
    inside = (x >= left) & (x <= right) & (y[:, None] >= top) & (y[:, None] <= bottom)
    return probabilities * (inside if kind == "hard" else torch.where(inside, 2 - score, score))


def finish(config: ConfigDict, outputs: Outputs) -> tuple[Tensor, ...]:
    """Corners and score [B, 5] on the canvas and, from MCN, mask probabilities [B, S, S]."""
    best = outputs.best()
    if outputs.mask_logits is None:
        return (best,)
    return best, suppress(outputs.mask_logits.sigmoid(), best, config.eval.asnls)


def _restored(
    config: ConfigDict, fit: Letterbox, box: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    if mask is not None:
        mask = fit.restore_mask(mask.cpu() > config.eval.mask_threshold) > 0
    return fit.restore_box(box[:4].cpu()), mask


def mask_scores(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """The IoU of two masks, and whether it exceeds each of `PRECISIONS`, as shares."""
    overlap = (int((predicted & true).sum()) + 1e-10) / (int((predicted | true).sum()) + 1e-10)
    return {"mask_iou": overlap} | {f"precision{x}": float(overlap > x / 100) for x in PRECISIONS}


def _score(
    config: ConfigDict, referent: Referent, fit: Letterbox, found: Sequence[Tensor], foreign: Sequence[Tensor]
) -> dict[str, float]:
    """One sentence's scores as shares, from what `finish` gave for it and for any foreign sentence."""
    truth = torch.tensor(referent.corners_in(fit.height, fit.width))
    box, mask = _restored(config, fit, *found)
    scores = {"accuracy": float(iou(box, truth) > 0.5)}
    if mask is not None:
        scores |= mask_scores(mask, referent.read_mask(fit.height, fit.width))
        scores["inconsistency"] = float(scores["accuracy"] != (scores["mask_iou"] >= 0.5))
    if foreign:
        scores["shuffled_accuracy"] = float(iou(fit.restore_box(foreign[0][:4].cpu()), truth) > 0.5)
    return scores


def _means(totals: Mapping[str, float], count: int) -> dict[str, Any]:
    """Percentages over all processes."""
    terms = {name: Term(*torch.tensor([x, count], dtype=torch.float64)) for name, x in totals.items()}
    terms = metrics.sum_terms_over_ranks(terms)
    means = {name: 100 * float(term.mean()) for name, term in terms.items()}
    return means | {"count": int(terms["accuracy"].size)}


def evaluate(config: ConfigDict, runner: Runner, data: Data, split: str) -> dict[str, Any]:
    """Means over sentences in percent, and pictures of the first few. The backbone sees each image once."""
    source = uncached(data.splits[split])
    assert isinstance(source, Scenes)
    size = (source.side, source.side)

    def apply(model: Any, batch: Batch) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        maps = pretrained.cached_maps(batch) or model.backbone(batch["image"] / 255)
        maps = [x[batch["owner"]] for x in maps]
        foreign = finish(config, model.ground(maps, batch["foreign"], size)) if config.eval.shuffled else ()
        return finish(config, model.ground(maps, batch["tokens"], size)), foreign

    totals: dict[str, float] = collections.defaultdict(float)
    samples: dict[str, Tile] = {}
    count = 0
    for batch, outputs in runner.map(apply, data.splits[split]):
        for row, owner in enumerate(batch["owner"].tolist()):
            referent = source.referents[int(batch["referent"][row])]
            height, width = batch["size"][owner].tolist()
            fit = Letterbox.fitting(height, width, source.side)
            found, foreign = ([x[row] for x in group] for group in outputs)
            real = int(batch["weight"][owner])
            count += real
            for name, score in _score(config, referent, fit, found, foreign).items():
                totals[name] += score * real
            if len(samples) < _SAMPLES and referent.image not in samples:
                box, mask = _restored(config, fit, *found)
                truth = referent.corners_in(height, width)
                pixels = pictures.draw(source.picture(referent), box.tolist(), mask, truth, side=256)
                samples[referent.image] = Tile(pixels, referent.sentences[int(batch["sentence"][row])])
    title = f"Predictions on {split} in magenta, and true boxes in white"
    sheet = encode_png(pictures.sheet([pictures.captioned(*tile) for tile in samples.values()]))
    return _means(totals, count) | {
        "samples.png": sheet,
        "samples": lambda: [gallery(title, samples.values())],
    }


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each image's "box" (corners in its own pixels) and "score" for --text, and a "picture" of them.

    Its "embedding" is of the image and the text together: the mean of the fused map that the box comes from.
    """
    sentence, folder = flags.get("text", ""), flags.get("pictures", "predictions")
    if not words_of(sentence):
        raise UserError('--mode=predict needs the words to look for, as in --text="the red cup on the left".')
    files = input_list(path, IMAGE_SUFFIXES)
    if not (config.text.encoder or spec.get("vocabulary")):
        spec = spec | {"vocabulary": scan_vocabulary(config, spec["words"])}
    tokenizer = tokenizer_for(config, spec)
    tokens = tokenizer([sentence]).to(runner.device)
    unknown = tokenizer.unknown_words(sentence)
    if tokenizer.cuts(sentence):
        _log.warning(
            "Only this much of --text fits text.max_tokens: %s", tokenizer.decode(tokens[0].tolist())
        )

    def apply(model: Any, canvas: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        if not flags.get("embed"):
            return finish(config, model(canvas, tokens)), {}
        with inputs_of(model, "head") as maps:
            found = finish(config, model(canvas, tokens))
        return found, {"embedding": maps[0][0].mean((1, 2)).tolist()}

    def read(file: Path) -> Tensor:
        if is_upright(config):
            return decode_image(file)
        if image_size(file) != image_size(file, upright=False):
            _log.warning(
                "%s lies on its side. It is read as it is stored, since data.upright is not true.", file
            )
        return decode_image(file, upright=False)

    def locate(file: Path, image: Tensor) -> dict[str, Any]:
        fit = Letterbox.fitting(image.shape[1], image.shape[2], config.data.image_size)
        found, embedding = runner(apply, fit.image(image)[None].to(runner.device) / 255)
        box, mask = _restored(config, fit, *(part[0] for part in found))
        result = {
            "input": origin(file),
            "text": sentence,
            "box": box.double().round(decimals=2).tolist(),
            "score": float(found[0][0, 4]),
        }
        if mask is not None:
            result["mask_pixels"] = int(mask.sum())
        if folder:
            digest = hashlib.sha256(repr((file.resolve(), sentence)).encode()).hexdigest()[:8]
            result["picture"] = str(picture := user_path(folder) / f"{file.stem[:100]}-{digest}.png")
            with replacing(picture) as draft:
                draft.write_bytes(
                    encode_png(pictures.captioned(pictures.draw(image, box.tolist(), mask), sentence))
                )
        return result | embedding | ({"unknown_words": unknown} if unknown else {})

    return shared_out(files, 1, lambda own: itertools.starmap(locate, read_each(config, own, read)))


def show(spec: Spec, batch: Batch, tokenizer: Tokenizer | None = None) -> list[Tile]:
    """Each training image with its true box, and its sentence."""
    tokenizer = tokenizer or Tokenizer(spec["vocabulary"], batch["tokens"].shape[1])
    boxes = corners(batch["box"] * batch["image"].shape[-1]).tolist()
    images = (255 * batch["image"]).round().byte() if batch["image"].is_floating_point() else batch["image"]
    masks = batch["mask"] > 0.5 if "mask" in batch else [None] * len(images)
    return [
        Tile(pictures.draw(image, (), mask, box), tokenizer.decode(tokens))
        for image, mask, box, tokens in zip(images, masks, boxes, batch["tokens"].tolist(), strict=True)
    ]


def export(config: ConfigDict, spec: Spec) -> Export:
    """A canvas in 0 … 1 and tokens → what `finish` gives."""
    side, vocabulary = config.data.image_size, spec.get("vocabulary", [])

    def inputs(key: Tensor, size: int) -> Batch:
        tokens = rng.randint(key, len(vocabulary) or spec["words"], (size, config.text.max_tokens))
        return {"image": rng.uniform(key, (size, 3, side, side)), "tokens": tokens}

    encoder = pretrained.text_network(config, spec)
    words = {"tokenizer": encoder["tokenizer"]} if encoder else {"vocabulary": vocabulary}
    return Export(
        function=lambda model, images, tokens: finish(config, model(images, tokens)),
        inputs=inputs,
        outputs=["box", "mask"] if config.model.name == "mcn" else ["box"],
        metadata=words | {"size": side, "mask_threshold": config.eval.mask_threshold},
    )
