"""Applies trained weights to shape files, and exports them as ONNX graphs."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, rng
from core.data import Batch, read_each
from core.data.images import encode_png
from core.data.packed import origin
from core.errors import UserError, abridge, suggest
from core.inference import PredictionRow, Runner, predict_files, shared_out
from core.paths import user_path
from core.reporting import dots
from core.storage import replacing
from core.task import Export
from projects.vipformer.data.inputs import read_input, shape_inputs, stored_clouds
from projects.vipformer.data.spec import ShapeSpec
from projects.vipformer.evaluate.parts import choose_parts, part_mask

_EMBEDDING_DECIMALS = 6
_NOT_MEASURED = -1
_QUERIES_AT_ONCE = 2**15
_PICTURE_SIDE = 384
_LISTED_CATEGORIES = 16


def predict(
    config: ConfigDict, spec: ShapeSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A row for each shape file under `path`.

    An encoder gives its "embedding", and a classifier also its "label", "probability" and "top5". A segmenter
    gives its "category", its "parts", and the path of a "picture" of them. "parts" has a label for every
    point or vertex of the file, in its order, even though the encoder sees only `eval.points` of them. A
    point that a depth camera did not measure has −1.
    """
    read = functools.partial(read_input, config, spec)

    def describe(model: Any, points: Tensor) -> list[PredictionRow]:
        features = model.point(points)
        rows = [{"embedding": x} for x in features.double().round(decimals=_EMBEDDING_DECIMALS).tolist()]
        if config.train.stage == "pretrain":
            return rows
        labels = classify.describe(model.classifier(features), spec["classes"])
        return [label | row for label, row in zip(labels, rows, strict=True)]

    def segment(files: list[Path]) -> list[PredictionRow]:
        return [_segment(spec, runner, flags, file, *shape) for file, shape in read_each(config, files, read)]

    if config.train.stage == "segment":
        return shared_out(shape_inputs(path), 1, segment)
    return predict_files(config, runner, shape_inputs(path), lambda file: read(file)[0], describe)


def _segment(
    spec: ShapeSpec, runner: Runner, flags: Mapping[str, str], file: Path, cloud: Tensor, vertices: Tensor
) -> PredictionRow:
    """The row of one file, from the two tensors of `read_input`."""
    classes = spec["classes"]
    category = _category_of(file, flags.get("category", ""), classes)
    if not spec["parts"][category]:
        raise UserError(f"{file}: no training shape was a {classes[category]}, so it has no parts.")
    clouds = cloud[None].to(runner.device)
    categories = torch.tensor([category], device=runner.device)
    allowed = part_mask(spec["parts"]).to(runner.device)[categories]
    is_measured = vertices.isfinite().all(1)
    queries = vertices[is_measured]

    def label_queries(model: Any) -> Tensor:
        chunks = queries.to(runner.device).split(_QUERIES_AT_ONCE)
        return torch.cat([choose_parts(model(clouds, categories, x[None]), allowed)[0] for x in chunks])

    predicted = runner(label_queries).cpu()
    parts = torch.full((len(vertices),), _NOT_MEASURED).masked_scatter(is_measured, predicted)
    row = {"input": origin(file), "category": classes[category], "parts": parts.tolist()}
    if flags.get("embed"):
        row["embedding"] = runner(lambda model: model.point(clouds))[0].tolist()
    if folder := flags.get("pictures", "predictions"):
        # A hash keeps apart the pictures of files with one name, and of one file as different categories.
        digest = hashlib.sha256(repr((file.resolve(), category)).encode()).hexdigest()
        picture = user_path(folder) / f"{file.stem[:100]}-{digest[:8]}.png"
        with replacing(picture) as draft:
            draft.write_bytes(encode_png(dots(queries, _PICTURE_SIDE, predicted)))
        row["picture"] = str(picture)
    return row


def _category_of(file: Path, given: str, classes: Sequence[str]) -> int:
    """The category that is `given`, or the only one, or the one that the file's folder is named for."""
    if not given and len(classes) == 1:
        return 0
    labels = {name.lower(): label for label, name in enumerate(classes)}
    wanted = (given or file.absolute().parent.name).lower()
    if wanted in labels:
        return labels[wanted]
    choices = abridge(classes, _LISTED_CATEGORIES)
    if given:
        raise UserError(f"--category is {given!r}, which is none of {choices}.{suggest(given, classes)}")
    raise UserError(
        f"The parts of {file} depend on its category. Give --category, or put it in a folder named for "
        f"one: {choices}."
    )


def export(config: ConfigDict, spec: ShapeSpec) -> Export:
    """The graph from "points" [B, eval.points, C] to "embedding" [B, 2D] and, for a classifier, "logits".

    A segmenter's also takes "category" [B], and gives only "logits" [B, eval.points, P], which cover the
    parts of all categories. The metadata's "parts" lists those of each, and its "unit_sphere" says whether
    the points must lie in it.
    """
    stored = stored_clouds(config, spec)
    unit_sphere = stored["in_unit_sphere"] if stored else config.data.normalize
    metadata = {"points": config.eval.points, "unit_sphere": unit_sphere}

    def points(key: Tensor, size: int) -> Batch:
        return {"points": rng.uniform(key, (size, config.eval.points, config.data.channels), -1, 1)}

    def with_category(key: Tensor, size: int) -> Batch:
        return points(key, size) | {"category": rng.randint(key, len(spec["classes"]), (size,))}

    def classified(model: Any, points: Tensor) -> tuple[Tensor, Tensor]:
        features = model.point(points)
        return features, model.classifier(features)

    if config.train.stage == "pretrain":
        return Export(lambda model, points: (model.point(points),), points, ["embedding"], metadata)
    metadata["classes"] = spec["classes"]
    if config.train.stage == "finetune":
        return Export(classified, points, ["embedding", "logits"], metadata)
    metadata["parts"] = spec["parts"]
    return Export(
        lambda model, points, category: model(points, category), with_category, ["logits"], metadata
    )
