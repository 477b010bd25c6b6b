"""Pretraining and classification, each as a `Task`."""

import functools

from ml_collections import ConfigDict
from torch import Tensor

from core import classify, optim, rng
from core.data import Batch, Data
from core.data.mixing import Mixing
from core.metrics import Terms
from core.reporting import Html
from core.state import State
from core.task import Average, Context, Recipe, Task
from core.tree import Params
from projects.parallelformer import configs, evaluate, options, predict, recipe, weights
from projects.parallelformer.data import default_spec, pictures
from projects.parallelformer.data.source import sample_ids
from projects.parallelformer.data.spec import SkeletonSpec
from projects.parallelformer.model import Classifier, Pretrainer


def build(config: ConfigDict, spec: SkeletonSpec | None = None) -> Task:
    """The task of `train.stage`. What the spec does not say is taken from the config's full data set."""
    configs.check(config, spec)
    config = config.copy_and_resolve_references()  # The task must not follow later changes to the caller's.
    spec = default_spec(config) | (spec or {})
    if config.train.stage == "pretrain":
        return _pretraining(config, spec)
    return _classification(config, spec)


def _pretraining(config: ConfigDict, spec: SkeletonSpec) -> Task:
    grid = options.grid(config)
    clip_shape = options.clip_shape(config, spec)
    preprocessing = options.preprocessing(config, spec)
    objective = options.objective(config)
    teacher = Average(config.pretrain.teacher_decay, rule=optim.matching("encoder.*"), for_inference=False)
    show = functools.partial(pictures.show, preprocessing, spec["classes"])

    def augment(batch: Batch, context: Context) -> Batch:
        return batch | {"clip": preprocessing(batch["clip"], context.keys)}

    def figures(state: State, data: Data) -> list[Html]:
        return [pictures.masked_examples(preprocessing, objective, data.splits["train"])]

    return Task(
        model=functools.partial(Pretrainer, options.model_options(config), grid),
        loss=objective.loss,
        optimizer=recipe.optimizer(config),
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, average=teacher),
        example=functools.partial(_random_batch, clip_shape, len(spec["classes"])),
        augment=augment,
        evaluate=functools.partial(evaluate.evaluate_encoder, preprocessing),
        predict=functools.partial(predict.predict, config, spec),
        export=evaluate.export(preprocessing, clip_shape, config.data.eval_share, classes=None),
        show=show,
        show_augmented=show,
        figures=figures,
        adapt=functools.partial(weights.initial_tensors, steps=grid[0], stream=config.data.stream),
        fresh=("head.*", "predictor.*", "decoder.*", "mask_token"),
        spare=_unused_gates(config.model.mode),
    )


def _classification(config: ConfigDict, spec: SkeletonSpec) -> Task:
    classes = spec["classes"]
    stage = config.train.stage
    grid = options.grid(config)
    clip_shape = options.clip_shape(config, spec)
    preprocessing = options.preprocessing(config, spec)
    show = functools.partial(pictures.show, preprocessing, classes)
    frozen = config.train.freeze if stage == "finetune" else ("encoder.*", *config.train.freeze)
    mixing = Mixing(
        config.augment.mixup,
        config.augment.cutmix,
        config.augment.mix_probability,
        config.augment.switch_probability,
        config.augment.mix_mode,
        config.augment.cutmix_range,
    )

    def train_logits(model: Classifier, batch: Batch) -> Tensor:
        return model(batch["clip"])  # `augment` has preprocessed it.

    def eval_logits(model: Classifier, batch: Batch) -> Tensor:
        return evaluate.output(preprocessing, model, batch["clip"])

    classification = classify.Classification.from_config(
        config,
        spec,
        train_logits=train_logits,
        eval_logits=eval_logits,
        show=show,
        head="head",
        example_ids=sample_ids,
    )

    def augment(batch: Batch, context: Context) -> Batch:
        clips = preprocessing(batch["clip"], context.keys)
        clips, targets = mixing(clips, classification.targets(batch["label"]), batch["weight"], context.key)
        return batch | {"clip": clips, "target": targets}

    fields = classification.task_fields()
    # As in upstream, the head always starts anew.
    fields["adapt"] = functools.partial(
        weights.initial_tensors, steps=grid[0], stream=config.data.stream, prefix="encoder."
    )
    architecture = options.model_options(config)
    return Task(
        model=functools.partial(Classifier, architecture, grid, len(classes), probe=stage == "probe"),
        optimizer=recipe.optimizer(config),
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, freeze=frozen),
        example=functools.partial(_random_batch, clip_shape, len(classes)),
        augment=augment,
        predict=functools.partial(predict.predict, config, spec),
        export=evaluate.export(preprocessing, clip_shape, config.data.eval_share, classes),
        show_augmented=show,
        fresh=("head.*",),
        spare=_unused_gates(config.model.mode),
        **fields,
    )


def _random_batch(clip_shape: tuple[int, ...], class_count: int, key: Tensor, size: int) -> Batch:
    return {
        "clip": rng.normal(rng.fold(key, "clip"), (size, *clip_shape)),
        "label": rng.randint(rng.fold(key, "label"), max(1, class_count), (size,)),
    }


def _unused_gates(mode: str) -> tuple[str, ...]:
    """The patterns of unexpected keys to ignore: upstream stores a gate in every block, used or not."""
    patterns = ("predictor.*.gate.*", "decoder.*.gate.*")
    return (*patterns, "encoder.*.gate.*") if mode == "coupling" else patterns


def masked_terms(
    config: ConfigDict, model: Pretrainer, teacher: Params, clips: Tensor, visible: Tensor, weight: Tensor
) -> Terms:
    """The config's pretraining loss for a given mask. See `MaskedPrediction.terms`."""
    return options.objective(config).terms(model, teacher, clips, visible, weight)
