"""Prediction and export of a trained segmenter."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, read_each
from core.data.images import encode_png
from core.data.packed import origin
from core.errors import UserError, abridge, suggest
from core.inference import PredictionRow, Runner, shared_out
from core.paths import user_path
from core.reporting import dots
from core.storage import replacing
from core.task import Export
from projects.vipformer.data.inputs import Input, InputReader, shape_inputs
from projects.vipformer.model.segmenter import Segmenter
from projects.vipformer.evaluate.parts import choose_parts, part_mask
from projects.vipformer.data.spec import ShapeSpec

_NOT_MEASURED = -1
_QUERIES_AT_ONCE = 2**15
_PICTURE_SIDE = 384
_LISTED_CATEGORIES = 16


def predict(
    config: ConfigDict, spec: ShapeSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """Each shape file's "category", its "parts", and the path of a "picture" of them.

    "parts" has a label for every point or vertex of the file, in its order, even though the encoder sees only
    `eval.points` of them. A point that a depth camera did not measure has −1.
    """
    reader = InputReader.from_config(config, spec)
    classes = spec["classes"]
    mask = part_mask(spec["parts"]).to(runner.device)
    picture_folder = flags.get("pictures", "predictions")

    def segment(file: Path, shape: Input) -> PredictionRow:
        category = _category_of(file, flags.get("category", ""), classes)
        if not spec["parts"][category]:
            raise UserError(f"{file}: no training shape was a {classes[category]}, so it has no parts.")
        cloud = torch.from_numpy(shape.cloud).to(runner.device)
        vertices = torch.from_numpy(shape.vertices)
        is_measured = vertices.isfinite().all(1)
        queries = vertices[is_measured]
        predicted = runner(_label_points, cloud, queries.to(runner.device), category, mask).cpu()
        parts = torch.full((len(vertices),), _NOT_MEASURED).masked_scatter(is_measured, predicted)

        result = {"input": origin(file), "category": classes[category], "parts": parts.tolist()}
        if flags.get("embed"):
            result["embedding"] = runner(lambda model: model.point(cloud[None]))[0].tolist()
        if picture_folder:
            picture = user_path(picture_folder) / _picture_name(file, category)
            with replacing(picture) as draft:
                draft.write_bytes(encode_png(dots(queries, _PICTURE_SIDE, predicted)))
            result["picture"] = str(picture)
        return result

    def segment_all(files: list[Path]) -> list[PredictionRow]:
        return [segment(file, shape) for file, shape in read_each(config, files, reader.read)]

    return shared_out(shape_inputs(path), 1, segment_all)


def _label_points(model: Segmenter, cloud: Tensor, queries: Tensor, category: int, mask: Tensor) -> Tensor:
    """Part labels [Q] at `queries` [Q, 3] of one `cloud` [N, C]. `mask` is the `part_mask`."""
    categories = torch.tensor([category], device=cloud.device)
    labels = []
    for chunk in queries.split(_QUERIES_AT_ONCE):
        logits = model(cloud[None], categories, chunk[None])
        labels.append(choose_parts(logits, mask[categories])[0])
    return torch.cat(labels)


def _category_of(file: Path, given: str, classes: Sequence[str]) -> int:
    """The category that is `given`, or the only one, or the one that the file's folder is named for."""
    labels = {name.lower(): label for label, name in enumerate(classes)}
    choices = abridge(classes, _LISTED_CATEGORIES)
    if given:
        if given.lower() not in labels:
            raise UserError(f"--category is {given!r}, which is none of {choices}.{suggest(given, classes)}")
        return labels[given.lower()]
    if len(classes) == 1:
        return 0
    folder = file.absolute().parent.name.lower()
    if folder not in labels:
        raise UserError(
            f"The parts of {file} depend on its category. Give --category, or put it in a folder named for "
            f"one: {choices}."
        )
    return labels[folder]


def _picture_name(file: Path, category: int) -> str:
    """A hash keeps apart the pictures of files with one name, and of one file as different categories."""
    digest = hashlib.sha256(repr((file.resolve(), category)).encode()).hexdigest()
    return f"{file.stem[:100]}-{digest[:8]}.png"


def export(config: ConfigDict, spec: ShapeSpec) -> Export:
    """The graph from "points" [B, eval.points, C] and "category" [B] to "logits" [B, eval.points, P].

    The logits cover the parts of all categories. The metadata's "parts" lists those of each.
    """
    cloud_shape = (config.eval.points, config.data.channels)

    def inputs(key: Tensor, size: int) -> Batch:
        return {
            "points": rng.uniform(key, (size, *cloud_shape), -1, 1),
            "category": rng.randint(key, len(spec["classes"]), (size,)),
        }

    def logits(model: Segmenter, points: Tensor, category: Tensor) -> Tensor:
        return model(points, category)

    metadata = InputReader.from_config(config, spec).export_metadata()
    metadata |= {"classes": spec["classes"], "parts": spec["parts"]}
    return Export(logits, inputs, ["logits"], metadata)
