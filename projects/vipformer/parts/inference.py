"""Prediction and export of a trained segmenter."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Spec, read_each
from core.data.images import encode_png
from core.data.packed import origin
from core.errors import UserError, abridge, suggest
from core.inference import Runner, shared_out
from core.paths import user_path
from core.reporting import dots
from core.storage import replacing
from core.task import Export
from projects.vipformer.clouds import Placed, place_like_test_data
from projects.vipformer.inference import input_metadata, shape_inputs
from projects.vipformer.parts.scoring import choose_parts, part_table

_QUERIES_AT_ONCE, _PICTURE_SIDE = 2**15, 384


def _category(file: Path, given: str, classes: Sequence[str]) -> int:
    """That of --category, or else the one that the file's folder is named for, or the only one."""
    numbers = {name.lower(): label for label, name in enumerate(classes)}
    if given and given.lower() not in numbers:
        raise UserError(
            f"--category is {given!r}, which is none of {abridge(classes, 16)}.{suggest(given, classes)}"
        )
    name = (given or (classes[0] if len(classes) == 1 else file.parent.name)).lower()
    if name not in numbers:
        raise UserError(
            f"The parts of {file} depend on its category. Give --category, or put it in a folder named for "
            f"one: {abridge(classes, 16)}."
        )
    return numbers[name]


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each shape's "category", "parts" with a label for each point of its file, and a "picture".

    A point that was not measured has the label −1.
    """
    owned = part_table(spec["parts"]).to(runner.device)
    folder = flags.get("pictures", "predictions")

    def label_points(model: Any, cloud: Tensor, category: Tensor, queries: Tensor) -> Tensor:
        runs = (model(cloud, category, None, run) for run in queries.split(_QUERIES_AT_ONCE, 1))
        return torch.cat([choose_parts(logits, owned[category])[0] for logits in runs])

    def segment(file: Path, placed: Placed) -> dict[str, Any]:
        label = _category(file, flags.get("category", ""), spec["classes"])
        if not spec["parts"][label]:
            raise UserError(f"{file}: no training shape was a {spec['classes'][label]}, so it has no parts.")
        vertices = torch.from_numpy(placed.vertices)
        is_measured = vertices.isfinite().all(1)
        queries = vertices[is_measured][None].to(runner.device)
        cloud = torch.from_numpy(placed.cloud)[None].to(runner.device)
        category = torch.tensor([label], device=runner.device)
        parts = runner(label_points, cloud, category, queries).cpu()
        of_each = torch.full((len(vertices),), -1).masked_scatter(is_measured, parts)
        result = {"input": origin(file), "category": spec["classes"][label], "parts": of_each.tolist()}
        if flags.get("embed"):
            result["embedding"] = runner(lambda model: model.point(cloud))[0].tolist()
        if folder:
            digest = hashlib.sha256(repr((file.resolve(), label)).encode()).hexdigest()[:8]
            picture = user_path(folder) / f"{file.stem[:100]}-{digest}.png"
            with replacing(picture) as draft:
                draft.write_bytes(encode_png(dots(queries[0], _PICTURE_SIDE, parts)))
            result["picture"] = str(picture)
        return result

    def work(files: list[Path]) -> Iterator[dict[str, Any]]:
        return itertools.starmap(
            segment, read_each(config, files, lambda x: place_like_test_data(x, config, spec))
        )

    return shared_out(shape_inputs(path), 1, work)


def export(config: ConfigDict, spec: Spec) -> Export:
    """Clouds and their categories → each point's logits over the parts of all categories."""

    def inputs(key: Tensor, size: int) -> Batch:
        points = rng.uniform(key, (size, config.eval.points, config.data.channels), -1, 1)
        return {"points": points, "category": rng.randint(key, len(spec["classes"]), (size,))}

    metadata = input_metadata(config, spec) | {"classes": spec["classes"], "parts": spec["parts"]}
    return Export(lambda model, points, category: model(points, category), inputs, ["logits"], metadata)
