"""Pretraining and classification, each as a `Task`."""

import functools
from typing import Any

from ml_collections import ConfigDict
from torch import Tensor

from core import classify, optim, rng
from core.config import Optimization
from core.data import Batch
from core.data.mixing import Mixing
from core.task import Average, Context, Recipe, Task
from projects.parallelformer import configs, evaluate, predict, weights
from projects.parallelformer.data import pictures
from projects.parallelformer.data.conversion import ClipFormat
from projects.parallelformer.data.source import sample_ids
from projects.parallelformer.data.spec import SkeletonSpec, default_spec
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.losses import MaskedPrediction
from projects.parallelformer.model import Classifier, Grid, Pretrainer


def build(config: ConfigDict, spec: SkeletonSpec | None = None) -> Task:
    """The task of `train.stage`. What the spec does not say is taken from the config's full data set."""
    configs.check(config, spec)
    config = config.copy_and_resolve_references()  # The task must not follow later changes to the caller's.
    spec = default_spec(config) | (spec or {})
    classes = spec["classes"]
    clip_format = ClipFormat(config, spec)
    frames, joints = config.data.frames, clip_format.layout.joints
    clip_shape = (clip_format.bodies, frames, joints, 3)
    grid = (frames // config.model.patch_frames, joints // config.model.patch_joints)
    preprocessing = Preprocessing(config, clip_format.confidences)

    def example(key: Tensor, size: int) -> Batch:
        return {
            "clip": rng.normal(rng.fold(key, "clip"), (size, *clip_shape)),
            "label": rng.randint(rng.fold(key, "label"), max(1, len(classes)), (size,)),
        }

    # Upstream stores a gate in every block, used or not.
    ungated = ["predictor", "decoder"] + (["encoder"] if config.model.mode == "coupling" else [])
    stage = _pretraining if config.train.stage == "pretrain" else _classification
    return Task(
        **stage(config, spec, grid, preprocessing),
        optimizer=Optimization.from_config(config).optimizer(functools.partial(_layers, config.model.depth)),
        example=example,
        predict=functools.partial(predict.predict, config, spec),
        export=predict.export(config, preprocessing, clip_shape, classes),
        show_augmented=functools.partial(pictures.show, preprocessing, classes),
        spare=tuple(f"{network}.*.gate.*" for network in ungated),
    )


def _pretraining(
    config: ConfigDict, spec: SkeletonSpec, grid: Grid, preprocessing: Preprocessing
) -> dict[str, Any]:
    """The task's fields for masked prediction."""
    objective = MaskedPrediction(config)
    teacher = Average(config.pretrain.teacher_decay, rule=optim.matching("encoder.*"), for_inference=False)
    return {
        "model": functools.partial(Pretrainer, config.model, grid),
        "augment": lambda batch, context: batch | {"clip": preprocessing(batch["clip"], context.keys)},
        "loss": objective.loss,
        "recipe": Recipe.from_config(config, spec["examples"], drop_last=True, average=teacher),
        "evaluate": functools.partial(evaluate.nearest_top1, preprocessing),
        "show": functools.partial(pictures.show, preprocessing, spec["classes"]),
        "figures": lambda _, data: [evaluate.masked_examples(preprocessing, objective, data.splits["train"])],
        "adapt": functools.partial(weights.initial_tensors, config, ""),
        "fresh": ("head.*", "predictor.*", "decoder.*", "mask_token"),
    }


def _classification(
    config: ConfigDict, spec: SkeletonSpec, grid: Grid, preprocessing: Preprocessing
) -> dict[str, Any]:
    """The task's fields for fine-tuning, or for training a head on the frozen encoder."""
    stage, options, classes = config.train.stage, config.augment, spec["classes"]
    frozen = config.train.freeze if stage == "finetune" else ("encoder.*", *config.train.freeze)
    chances = (options.mix_probability, options.switch_probability)
    mixing = Mixing(options.mixup, options.cutmix, *chances, options.mix_mode, options.cutmix_range)
    classification = classify.Classification.from_config(
        config,
        spec,
        train_logits=lambda model, batch: model(batch["clip"]),  # `augment` has preprocessed it.
        eval_logits=lambda model, batch: model(preprocessing(batch["clip"])),
        show=functools.partial(pictures.show, preprocessing, classes),
        head="head",
        example_ids=sample_ids,
    )

    def augment(batch: Batch, context: Context) -> Batch:
        clips = preprocessing(batch["clip"], context.keys)
        clips, targets = mixing(clips, classification.targets(batch["label"]), batch["weight"], context.key)
        return batch | {"clip": clips, "target": targets}

    return {
        **classification.task_fields(),
        "model": functools.partial(Classifier, config.model, grid, len(classes), probe=stage == "probe"),
        "augment": augment,
        "recipe": Recipe.from_config(config, spec["examples"], drop_last=True, freeze=frozen),
        # As in upstream, the head always starts anew.
        "adapt": functools.partial(weights.initial_tensors, config, "encoder."),
        "fresh": ("head.*",),
    }


def _layers(depth: int, decay: float) -> optim.Multipliers:
    """Layer-wise rate decay for an encoder of `depth` blocks.

    The embeddings are layer 0, block i is layer i + 1, and everything else is layer depth + 1. A layer's rate
    is multiplied by decay^(depth + 1 − layer).
    """
    embeddings = ["encoder.embed.*", "encoder.places.*"]
    blocks = [[f"encoder.blocks.{index}.*"] for index in range(depth)]
    # It is not strict, since the encoder may be frozen.
    return optim.layer_decay([embeddings, *blocks], decay, strict=False, include_head=True)
