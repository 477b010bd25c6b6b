"""What evaluation, prediction and export make of a trained encoder or classifier."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.data import Batch, Data, Screen, Source, Spec, Subset
from core.data.folders import input_list
from core.data.packed import origin
from core.inference import Runner, inputs_of, predict_files, shared_out
from core.reporting import Tile
from core.task import Export
from projects.parallelformer import configs, packed_files, pictures, storing
from projects.parallelformer.clip_files import CLIP_SUFFIXES, Converted, parse_clip
from projects.parallelformer.clips import Clips
from projects.parallelformer.model import Pretrainer
from projects.parallelformer.skeletons import layout_of
from projects.parallelformer.transforms import model_input
from third_party.skeleton_sets import Clip


def output(config: ConfigDict, model: nn.Module, clips: Tensor) -> Tensor:
    """Logits [N, classes] or, from a pretrained model, its mean feature [N, D]."""
    if isinstance(model, Pretrainer):
        return model.encoder(model_input(config, clips)).unflatten(0, (-1, clips.shape[1])).mean((1, 2, 3))
    return model(model_input(config, clips))


def _collect(config: ConfigDict, runner: Runner, source: Source) -> dict[str, Tensor]:
    def apply(model: nn.Module, batch: Batch) -> Batch:
        return {"output": output(config, model, batch["clip"]), "label": batch["label"], "row": batch["row"]}

    return runner.collect(apply, source, everywhere=False)


def evaluate_encoder(config: ConfigDict, runner: Runner, data: Data, split: str) -> dict[str, float]:
    """How often the nearest training clip, by the cosine of standardised features, has the right label."""
    known, asked = (_collect(config, runner, data.splits[name]) for name in ("neighbours", split))
    if not known:  # Rank 0 alone has them.
        return {}
    variance, mean = torch.var_mean(known["output"], 0, correction=0)
    keys, queries = (
        nn.functional.normalize((x["output"] - mean) / (variance + 1e-6).sqrt()) for x in (known, asked)
    )
    nearest = torch.cat([(rows @ keys.T).argmax(1) for rows in queries.split(1024)])
    correct = known["label"][nearest] == asked["label"]
    return {"nearest_top1": 100 * float(correct.double().mean()), "count": len(correct)}


def _clips_of(source: Source) -> Clips:
    assert isinstance(source, Clips | Subset)
    return source if isinstance(source, Clips) else _clips_of(source.source)


def evaluate_classifier(
    config: ConfigDict, spec: Spec, runner: Runner, data: Data, split: str
) -> dict[str, Any]:
    """A classifier's metrics and mistakes, and the arrays that `fuse` reads."""
    source, classes = data.splits[split], spec["classes"]
    found = _collect(config, runner, source)
    if not found:
        return {}
    logits, labels = found["output"], found["label"]
    return classify.score_logits(logits, labels, classes) | {
        "id": np.array([_clips_of(source).sample_id(row) for row in found["row"].tolist()]),
        "label": labels.numpy(),
        "logits": logits.numpy(),
        "classes": np.array(classes),
        "mistakes": lambda: classify.mistakes(
            split,
            source,
            classify.example_scores(logits, labels),
            classes,
            functools.partial(show, config, spec),
        ),
    }


def show(config: ConfigDict, spec: Spec, batch: Batch) -> list[Tile]:
    """Four frames of each clip, with its class."""
    flat = config.data.channels == "xyc"
    strips = (pictures.strip(clip, layout_of(config), 4, confidences=flat) for clip in batch["clip"])
    captions = (spec["classes"][label] if label >= 0 else "" for label in batch["label"])
    return list(map(Tile, strips, captions))


def predict(
    config: ConfigDict, spec: Spec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Each clip's "label", "probability" and "top5" or, from a pretrained model, its "embedding".

    That is the encoder's mean feature, which a classifier adds if asked to. A file of many clips gives a row
    for each, with its name as "clip".
    """
    cropping = configs.cropping(config)
    screen = Screen(config)
    usual = spec.get("axes", "")

    def cropped(clip: Converted, name: str) -> Tensor:
        storing.note_omissions(config, np.array([clip.omitted]), lambda _: name, screen)
        [first], [last] = cropping.windows(np.array([len(clip.frames)]), None)
        return cropping.resize([clip.frames[first:last]])[0]

    def read(file: Path) -> Tensor:
        # An .npz file's clips are used where they are, and so are arrays like them.
        as_stored = spec.get("off_centre") and file.suffix.lower() == ".npy"
        return cropped(parse_clip(file, config, usual, centre=not as_stored), origin(file))

    def predict_packed(file: Path, clips: list[Clip]) -> list[dict[str, Any]]:
        names, tensors = [], []
        for clip in clips:
            converted = packed_files.converted(config, file, clip, usual)
            place = f"{origin(file)}, {clip.name}"
            if len(converted.frames):
                names.append(clip.name)
                tensors.append(cropped(converted, place))
            else:
                screen.pass_over("clips with nobody in them", [place])
        rows = runner(describe, torch.stack(tensors).to(runner.device)) if tensors else []
        return [{"input": origin(file), "clip": name, **row} for name, row in zip(names, rows, strict=True)]

    def describe(model: nn.Module, clips: Tensor) -> list[dict[str, Any]]:
        if isinstance(model, Pretrainer):
            return [{"embedding": row} for row in output(config, model, clips).tolist()]
        if not flags.get("embed"):
            return classify.describe(output(config, model, clips), spec["classes"])
        with inputs_of(model, "head") as features:
            rows = classify.describe(output(config, model, clips), spec["classes"])
        embeddings = features[0].mean((1, 2, 3)).tolist()
        return [row | {"embedding": x} for row, x in zip(rows, embeddings, strict=True)]

    sets = packed_files.sets_at(path, CLIP_SUFFIXES) if path else []
    if not sets:
        return predict_files(config, runner, input_list(path, CLIP_SUFFIXES), read, describe)
    return itertools.chain.from_iterable(
        shared_out(packed_files.clips_in(file), runner.batch_size, functools.partial(predict_packed, file))
        for file in sets
    )


def export(config: ConfigDict, spec: Spec) -> Export:
    """Centred joints → `output`."""
    layout, frames, classifies = layout_of(config), config.data.frames, config.train.stage != "pretrain"
    metadata = {
        "frames": frames,
        "centre_joint": layout.centre,
        "eval_share": config.data.eval_share,
        "channels": config.data.channels or "xyz",
    }
    return Export(
        function=functools.partial(output, config),
        inputs=lambda key, size: {
            "clips": rng.normal(key, (size, config.skeleton.bodies, frames, layout.joints, 3))
        },
        outputs=["logits" if classifies else "embedding"],
        metadata=metadata | ({"classes": spec["classes"]} if classifies else {}),
    )
