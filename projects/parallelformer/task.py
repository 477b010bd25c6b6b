"""Pretraining and classification, each as a `Task`."""

import functools
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import classify, losses, metrics, optim, rng
from core.data import Batch, Data, Spec, name_of
from core.data.mixing import Mixing
from core.metrics import Terms
from core.model import call
from core.reporting import Html, Tile, gallery
from core.state import State
from core.storage import Weights
from core.task import Average, Context, Recipe, Task
from core.tree import Params
from projects.parallelformer import configs, inference, masking, pictures, recipe
from projects.parallelformer.data import default_spec
from projects.parallelformer.model import Classifier, Pretrainer, to_patches
from projects.parallelformer.skeletons import layout_of
from projects.parallelformer.transforms import model_input
from projects.parallelformer.weights import with_time_steps


def _task(config: ConfigDict, spec: Spec, **fields: Any) -> Task:
    """What all stages share."""
    shape = (config.skeleton.bodies, config.data.frames, layout_of(config).joints, 3)

    def example(key: Tensor, size: int) -> Batch:
        return {
            "clip": rng.normal(rng.fold(key, "clip"), (size, *shape)),
            "label": rng.randint(rng.fold(key, "label"), max(1, len(spec["classes"])), (size,)),
        }

    # Upstream stores a gate in every block, used or not.
    gated = ["predictor", "decoder"] + ["encoder"] * (config.model.mode == "coupling")
    return Task(
        optimizer=recipe.optimizer(config),
        example=example,
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(config, spec),
        show=functools.partial(inference.show, config, spec),
        show_augmented=functools.partial(inference.show, config, spec),
        spare=tuple(f"{network}.*.gate.*" for network in gated),
        **fields,
    )


def masked_terms(
    config: ConfigDict, model: Pretrainer, teacher: Params, clips: Tensor, visible: Tensor, weight: Tensor
) -> Terms:
    """loss = latent_weight · latent + motion, at the tokens other than `visible` [S, K, V']."""
    options = config.pretrain
    with torch.no_grad():
        features = call(
            model.encoder, {name.removeprefix("encoder."): x for name, x in teacher.items()}, clips
        )
    targets = (features, to_patches(masking.motion(clips, options.motion_stride), *model.encoder.patch))
    hidden = masking.hidden_mask(visible, model.grid[0])
    latent, motion = (
        masking.hidden_error(predicted, target, hidden, options.standardize_targets)
        .view(len(clips), -1)
        .mean(1)
        for predicted, target in zip(model(clips, visible), targets, strict=True)
    )
    values = {"loss": options.latent_weight * latent + motion, "latent": latent, "motion": motion}
    return {name: metrics.weighted(value, weight) for name, value in values.items()}


def _pretraining(config: ConfigDict, spec: Spec) -> Task:
    options, grid = config.pretrain, configs.grid(config)
    patch = (config.model.patch_frames, config.model.patch_joints)

    def choose_visible(clips: Tensor, keys: Tensor) -> Tensor:
        scores = masking.motion_scores(to_patches(clips, *patch), options.mask_temperature)
        draws = rng.uniform(rng.fold(keys, "mask"), (config.skeleton.bodies, *grid)).flatten(0, 1)
        return masking.choose_visible(scores, draws.to(scores.dtype), options.mask_ratio)

    def loss(model: Pretrainer, batch: Batch, context: Context) -> Terms:
        visible = choose_visible(batch["clip"], context.keys)
        return masked_terms(config, model, context.ema["params"], batch["clip"], visible, batch["weight"])

    def figures(state: State, data: Data) -> list[Html]:
        source, tiles = data.splits["train"], []
        for row in range(0, len(source), -(-len(source) // 3)):
            clips = source.read(np.array([row]), None)["clip"]
            hidden = masking.hidden_mask(
                choose_visible(model_input(config, clips), rng.key(row)[None]), grid[0]
            )
            hidden = hidden.repeat_interleave(patch[0], 1).repeat_interleave(patch[1], 2)
            strip = pictures.strip(
                clips[0],
                layout_of(config),
                min(10, grid[0]),
                hidden,
                confidences=config.data.channels == "xyc",
            )
            tiles.append(Tile(strip, name_of(source, row)))
        return [gallery("Training clips, with the masked joints in orange", tiles)]

    teacher = Average(options.teacher_decay, rule=optim.matching("encoder.*"), for_inference=False)
    return _task(
        config,
        spec,
        model=functools.partial(Pretrainer, config.model, grid),
        loss=loss,
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, average=teacher),
        augment=lambda batch, context: batch | {"clip": model_input(config, batch["clip"], context.keys)},
        evaluate=functools.partial(inference.evaluate_encoder, config),
        adapt=lambda weights: with_time_steps(weights.tensors, grid[0]),
        figures=figures,
        fresh=("head.*", "predictor.*", "decoder.*", "mask_token"),
    )


def _classification(config: ConfigDict, spec: Spec) -> Task:
    options, classes, grid, stage = config.augment, spec["classes"], configs.grid(config), config.train.stage
    class_weights = classify.class_weights(config, spec)
    mixing = Mixing(
        options.mixup,
        options.cutmix,
        options.mix_probability,
        options.switch_probability,
        options.mix_mode,
        options.cutmix_range,
    )

    def augment(batch: Batch, context: Context) -> Batch:
        targets = losses.smoothed_targets(batch["label"], len(classes), config.train.label_smoothing)
        clips, targets = mixing(
            model_input(config, batch["clip"], context.keys), targets, batch["weight"], context.key
        )
        return batch | {"clip": clips, "target": targets}

    def loss(model: Classifier, batch: Batch, context: Context) -> Terms:
        return classify.training_terms(model(batch["clip"]), batch["target"], batch, class_weights)

    def example_loss(model: Classifier, batch: Batch) -> Tensor:
        return losses.cross_entropy(inference.output(config, model, batch["clip"]), batch["label"])

    def adapt(weights: Weights) -> Params:
        encoder = {name: x for name, x in weights.tensors.items() if name.startswith("encoder.")}
        return with_time_steps(encoder, grid[0])

    frozen = config.train.freeze if stage == "finetune" else ("encoder.*", *config.train.freeze)
    return _task(
        config,
        spec,
        model=functools.partial(Classifier, config.model, grid, len(classes), probe=stage == "probe"),
        loss=loss,
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, freeze=frozen),
        augment=augment,
        evaluate=functools.partial(inference.evaluate_classifier, config, spec),
        example_loss=example_loss,
        best=(classify.best_metric(config),),
        adapt=adapt,
        fresh=("head.*",),
    )


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task of `train.stage`. The spec has "examples" and "classes"."""
    configs.check(config)
    config = configs.with_channels(config, spec)
    spec = default_spec(config) | (spec or {})
    return _pretraining(config, spec) if config.train.stage == "pretrain" else _classification(config, spec)
