"""Loads the splits and the spec.

Fine-tuning has "train", "val" and "test". In pretraining, "train" is used without labels; the SVM is fitted
on "probe" and scored on "val" and "test"; and "test_pairs" has held-out shapes whose renderings are
retrieved.
"""

import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from core import classify
from core.config import extended
from core.data import Data, Screen, Source, Spec, history, identity
from core.data.folders import FileList
from core.data.packed import is_folder
from core.data.sampling import base_rows
from core.data.splitting import Holdout, with_holdout
from core.errors import UserError
from projects.vipformer import configs
from projects.vipformer.data import layouts, parts, synthetic
from projects.vipformer.data.shapes import Collection, Shapes
from projects.vipformer.data.spec import ShapeSpec


def load(config: ConfigDict, spec: ShapeSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    stage = config.train.stage
    is_synthetic = configs.is_synthetic(config)
    if is_synthetic:
        sizes = (config.data.synthetic_shapes, config.data.stored_points)
        root = synthetic.folder(*sizes, config.data.cache_dir, with_parts=stage == "segment")
    else:
        root = layouts.find_root(config)
    load_stage = {"pretrain": _load_pretraining, "finetune": _load_finetuning, "segment": parts.load}[stage]
    data = load_stage(config, root, spec, Screen(config))
    if spec is None and "train" not in data.splits:
        layout = layouts.LAYOUTS[config.data.dataset]
        raise UserError(f"{root} has no training shapes. Lay it out as\n{layout}")
    return dataclasses.replace(data, generated=root.name if is_synthetic else "").limited(config.data.limit)


def _load_finetuning(config: ConfigDict, root: Path, spec: ShapeSpec | None, screen: Screen) -> Data:
    collection = layouts.read(config, root, screen, (spec or {}).get("classes", ()))
    _require_points(config, collection, "data.points", "eval.points")
    classes = collection.classes
    if len(classes) < 2:
        raise UserError(f"Fine-tuning needs shapes of two or more classes, and {root} has {len(classes)}.")
    for shapes in collection.splits.values():
        unlabelled = shapes.where(~shapes.has_class(config.data.ignored_labels))
        screen.pass_over("shapes without a class, or in data.ignored_labels", unlabelled.names())
    collection = _separated(config, _labelled(config, collection), screen)
    if spec and not collection.has_splits and not _is_training_set(collection.splits["train"]):
        collection = collection._replace(splits={"test": collection.splits["train"]})
    splits, class_counts = _prepared_splits(config, collection, screen)
    return screen.data(splits, ShapeSpec(classes=classes, stored_clouds=collection.stored) | class_counts)


def _is_training_set(shapes: Shapes) -> bool:
    """Whether shape files without splits are, or may be, those that the loaded weights were trained on."""
    past = history.current()
    if past.recognises and past.overlap != "any":  # Weights of earlier releases saved nothing to tell by.
        return True
    files = shapes.inputs()
    return isinstance(files, FileList) and past.is_training_set(files, lambda: identity.of_files(files))


def _load_pretraining(config: ConfigDict, root: Path, spec: ShapeSpec | None, screen: Screen) -> Data:
    is_scoring = spec is not None
    has_images = configs.uses_images(config) and (spec is None or spec.get("images", True))
    # Scoring weights needs ShapeNet only for retrieval, and does without it.
    can_retrieve = has_images and is_folder(root / "ShapeNet")
    if is_scoring and config.data.dataset == "shapenet" and not can_retrieve:
        own = Collection({}, [])
    else:
        own = _separated(config, layouts.read(config, root, screen), screen)
        _require_points(config, own, "data.points")

    splits: dict[str, Source] = {}
    pairs = None
    if "train" in own.splits and has_images:
        splits, pairs = _rendered_splits(config, own, screen)
        if not splits and not is_scoring:
            raise UserError(
                f"No shape in {root} has an image. Set --config.loss.mode=imc-only, or lay it out as\n"
                + layouts.LAYOUTS[config.data.dataset]
            )
    elif "train" in own.splits:
        splits["train"] = own.splits["train"]

    probed = own
    if config.data.probe not in ("own", "none"):
        probed = _separated(config, layouts.read(_probe_config(config), root, screen), screen)
    probe_splits, fold = _probe_splits(config, probed)
    splits |= probe_splits
    if pairs is not None:
        _require_points(config, own, "eval.points")
        splits["test_pairs"] = pairs

    for name, shapes in own.splits.items():
        is_probed = probed is own and name in splits
        is_retrieved = name == "test" and pairs is not None
        if name != "train" and not is_probed and not is_retrieved:
            screen.pass_over(f"{name} shapes that nothing scores", shapes.names(), "See data.probe.")
    scanned = ShapeSpec(images=has_images, probe_classes=probed.classes, stored_clouds=probed.stored) | fold
    # The manifest has the splits that the data came with, since the probe's hold-out is pretrained on too.
    return dataclasses.replace(screen.data(splits, scanned), self_supervised=True, listed=own.splits)


def _probe_config(config: ConfigDict) -> ConfigDict:
    """The config that reads the set of `data.probe`: with its labels, and without images or `data.table`."""
    if config.data.probe == config.data.dataset:
        return config
    data = {"dataset": config.data.probe, "probe": "own", "table": ""}
    return extended(ConfigDict(config.to_dict()), data=data, loss={"mode": "imc-only"})


def _separated(config: ConfigDict, collection: Collection, screen: Screen) -> Collection:
    """`Screen.separate`, with the splits still as `Shapes`."""
    screen.benchmark = collection.is_fixed
    for shapes in collection.splits.values():
        if isinstance(shapes.origins, FileList) and not collection.is_fixed:
            identity.of_files(shapes.origins, config.data.cache_dir)  # Once, for all that follows.
    splits = {}
    for name, source in screen.separate(collection.splits).items():
        shapes, kept = base_rows(source)
        splits[name] = shapes.where(kept)
    return collection._replace(splits=splits)


def _rendered_splits(
    config: ConfigDict, collection: Collection, screen: Screen
) -> tuple[dict[str, Source], Source | None]:
    """The "train" split of the shapes that have images, if any do; and those to retrieve, if there are any.

    The latter are the test shapes that have images, or else `data.retrieval_holdout` of the training ones.
    """
    train = collection.splits["train"]
    screen.pass_over("shapes that have no image to pretrain with", train.where(~train.has_images()).names())
    rendered = {
        name: dataclasses.replace(shapes.where(shapes.has_images()), image_size=configs.image_size(config))
        for name, shapes in collection.splits.items()
    }
    train, test = rendered["train"], rendered.get("test")
    splits: dict[str, Source] = {"train": train} if train else {}
    if test:
        return splits, test
    if train and (holdout := config.data.retrieval_holdout):
        divided = with_holdout(splits, Holdout(holdout, by_position=collection.is_fixed))
        return {"train": divided["train"]}, divided["val"]
    return splits, None


def _probe_splits(config: ConfigDict, collection: Collection) -> tuple[dict[str, Source], Spec]:
    """The labelled training shapes as "probe", with "val" and "test", if any are scored; and any "fold"."""
    if config.data.probe == "none" or len(collection.classes) < 2:
        return {}, {}
    # A copy keeps this hold-out from being refused for weights without a record: pretraining saw no labels.
    with history.following(dataclasses.replace(history.current())):
        splits, counts = _prepared_splits(config, _labelled(config, collection))
    if "train" not in splits or len(splits) == 1:
        return {}, {}
    _require_points(config, collection, "eval.points")
    return {"probe": splits.pop("train")} | splits, Spec(fold=counts["fold"]) if "fold" in counts else {}


def _labelled(config: ConfigDict, collection: Collection) -> Collection:
    """Only the shapes that have a class, and the splits that have such shapes."""
    splits = {name: x.where(x.has_class(config.data.ignored_labels)) for name, x in collection.splits.items()}
    return collection._replace(splits={name: shapes for name, shapes in splits.items() if len(shapes)})


def _prepared_splits(
    config: ConfigDict, collection: Collection, screen: Screen | None = None
) -> tuple[dict[str, Source], Spec]:
    splits = collection.splits
    labels = splits["train"].class_labels() if "train" in splits else None
    return classify.prepared_splits(
        config, splits, labels, collection.classes, by_position=collection.is_fixed, screen=screen
    )


def _require_points(config: ConfigDict, collection: Collection, *keys: str) -> None:
    layouts.require_points(config, [shapes.points for shapes in collection.splits.values()], *keys)
