"""Builds the splits and the spec.

Fine-tuning has "train", "val" and "test". In pretraining, "train" is unlabelled; the SVM is fitted on "probe"
and scored on "val" and "test", and "test_pairs" has held-out shapes with renderings, for retrieval.
"""

import dataclasses
import functools
import logging
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core import classify
from core.data import Data, Screen, Source, Spec, hold_out, open_root, with_validation
from core.data.folders import numbered
from core.data.packed import is_folder
from core.errors import UserError
from projects.vipformer import configs, layouts, synthetic
from projects.vipformer.layouts import Collection
from projects.vipformer.parts import data as parts_data
from projects.vipformer.shapes import Shapes

_log = logging.getLogger(__name__)


def default_spec(config: ConfigDict) -> Spec:
    """What can be said of the data without reading it. Classes are numbered."""
    if config.train.stage == "segment":
        return parts_data.default_spec()
    sizes = {"shapenet": (43_783, 40), "scanobjectnn": (2_309, 15)}
    examples, classes = sizes.get(config.data.dataset, (9_840, 40))
    return {"examples": examples, "classes": numbered(classes), "images": True}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    if config.train.stage == "segment":
        return parts_data.load(config, spec)
    layout, screen = layouts.LAYOUTS[config.data.dataset], Screen(config)
    generated = config.data.synthetic_shapes and not config.data.root
    root = (
        synthetic.folder(config)
        if generated
        else open_root(
            config, layout, functools.partial(layouts.fits, config), in_place=layouts.EXAMPLE_SUFFIXES
        )
    )
    splits, found = (_finetuning if config.train.stage == "finetune" else _pretraining)(
        config, root, spec, screen
    )
    if spec is None and "train" not in splits:
        raise UserError(f"{root} has no training shapes. Lay it out as\n{layout}")
    return screen.data(splits, found, root.name if generated else "").limited(config.data.limit)


def _with_enough_points(config: ConfigDict, collection: Collection, *keys: str) -> Collection:
    stored = min(shapes.points.shape[1] for shapes in collection.splits.values())
    for key in keys:
        if config[key] > stored:
            raise UserError(f"{key} is {config[key]}, but the data's clouds have {stored} points.")
    return collection


def _labelled(config: ConfigDict, collection: Collection, screen: Screen | None = None) -> dict[str, Shapes]:
    """The shapes that have a class. The `screen` is told of the others."""
    unused = (-1, *config.data.ignored_labels)
    if screen:
        for shapes in collection.splits.values():
            rows = np.flatnonzero(np.isin(shapes.class_labels(), unused))
            screen.pass_over("shapes without a class, or in data.ignored_labels", map(shapes.name, rows))
    kept = {name: x.where(~np.isin(x.labels, unused)) for name, x in collection.splits.items()}
    return {name: shapes for name, shapes in kept.items() if len(shapes)}


def _finetuning(
    config: ConfigDict, root: Path, spec: Spec | None, screen: Screen
) -> tuple[dict[str, Source], Spec]:
    collection = layouts.read(config, root, config.data.dataset, screen, (spec or {}).get("classes", ()))
    _with_enough_points(config, collection, "data.points", "eval.points")
    if len(collection.classes) < 2:
        raise UserError(
            f"Fine-tuning needs shapes of two or more classes, and {root} has {len(collection.classes)}."
        )
    labelled = _labelled(config, collection, screen)
    labels = labelled["train"].class_labels() if "train" in labelled else None
    splits, counts = classify.prepared_splits(config, labelled, labels, collection.classes)
    return splits, {"classes": collection.classes, "stored_clouds": collection.stored} | counts


def _rendered(shapes: Shapes, size: tuple[int, int]) -> Shapes:
    """Those of the shapes that have renderings, read with them."""
    counts = shapes.renderings.counts if shapes.renderings else np.zeros(len(shapes.labels))
    return dataclasses.replace(shapes.where(counts > 0), image_size=size)


def _pretraining(
    config: ConfigDict, root: Path, spec: Spec | None, screen: Screen
) -> tuple[dict[str, Source], Spec]:
    images = config.loss.mode != "imc-only" and (spec or {}).get("images", True)
    # Scoring weights on another set needs the pretraining shapes only for retrieval.
    absent = config.data.dataset == "shapenet" and not (images and is_folder(root / "ShapeNet"))
    own = Collection({}, [])
    if spec is None or not absent:
        own = _with_enough_points(
            config, layouts.read(config, root, config.data.dataset, screen), "data.points"
        )
    splits: dict[str, Source] = {name: x for name, x in own.splits.items() if name == "train"}
    if images and splits:
        rendered = {
            name: _rendered(shapes, configs.image_size(config)) for name, shapes in own.splits.items()
        }
        if spec is None and not len(rendered["train"]):
            raise UserError(
                f"No shape in {root} has an image. Set --config.loss.mode=imc-only, or lay it out as\n"
                + layouts.LAYOUTS[config.data.dataset]
            )
        bare = np.flatnonzero(~np.isin(own.splits["train"].rows, rendered["train"].rows))
        screen.pass_over("shapes that have no image to pretrain with", map(own.splits["train"].name, bare))
        splits = {"train": rendered["train"]} if len(rendered["train"]) else {}
        if len(rendered.get("test", ())):
            splits["pairs"] = rendered["test"]
        elif splits and config.data.retrieval_holdout:
            splits["train"], splits["pairs"] = hold_out(splits["train"], config.data.retrieval_holdout)

    probe = (
        own if config.data.probe in ("own", "none") else layouts.read(config, root, config.data.probe, screen)
    )
    has_probe = config.data.probe != "none" and len(probe.classes) > 1
    labelled = with_validation(_labelled(config, probe), config.data.holdout) if has_probe else {}
    if "train" in labelled and len(labelled) > 1:
        _with_enough_points(config, probe, "eval.points")
        splits |= {"probe": labelled.pop("train")} | labelled
    if "pairs" in splits:
        _with_enough_points(config, own, "eval.points")
        splits["test_pairs"] = splits.pop("pairs")
    return splits, {"images": images, "probe_classes": probe.classes, "stored_clouds": probe.stored}
