"""Pretraining and classification, each as a `Task`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, losses, metrics, optim, rng
from core.data import Batch, Data, Source, Spec, Subset, name_of
from core.data.folders import input_files
from core.data.mixing import Mixing
from core.inference import Runner
from core.metrics import Terms
from core.model import call
from core.reporting.figures import Tile, gallery
from core.reporting.markup import Html
from core.state import State
from core.task import Average, Best, Context, Export, Recipe, Task
from core.tree import Params
from projects.parallelformer import configs, masking, pictures, recipe, transforms
from projects.parallelformer.clip_files import CLIP_SUFFIXES, read_clip
from projects.parallelformer.clips import Clips
from projects.parallelformer.data import default_spec
from projects.parallelformer.model import Classifier, Pretrainer, to_patches
from projects.parallelformer.skeletons import layout_of
from projects.parallelformer.weights import with_time_steps


def _input(config: ConfigDict, clips: Tensor, keys: Tensor | None = None) -> Tensor:
    """The model's input from joints as the source read them; augmented if there are keys."""
    if keys is not None:
        clips = transforms.augment(clips, keys, layout_of(config), config.augment)
    return transforms.to_input(clips, layout_of(config), config.data.stream, config.data.unit_variance)


def _output(config: ConfigDict, model: nn.Module, clips: Tensor) -> Tensor:
    """Logits [N, classes] or, from a pretrained model, its mean feature [N, D]."""
    if isinstance(model, Pretrainer):
        return model.encoder(_input(config, clips)).unflatten(0, (-1, clips.shape[1])).mean((1, 2, 3))
    return model(_input(config, clips))


def _collect(config: ConfigDict, runner: Runner, source: Source) -> dict[str, Tensor]:
    return runner.collect(
        lambda model, b: {"output": _output(config, model, b["clip"]), "label": b["label"], "row": b["row"]},
        source,
    )


def _shared(
    config: ConfigDict, spec: Spec, output: str, describe: Callable[[Tensor], list[dict[str, Any]]]
) -> dict[str, Any]:
    """The fields of `Task` that differ between stages only in what the model's output is."""
    layout, cropping, bodies = layout_of(config), configs.cropping(config), config.skeleton.bodies

    def example(key: Tensor, size: int) -> Batch:
        return {
            "clip": rng.normal(rng.fold(key, "clip"), (size, bodies, cropping.frames, layout.joints, 3)),
            "label": rng.randint(rng.fold(key, "label"), max(1, len(spec["classes"])), (size,)),
        }

    def predict(runner: Runner, path: Path | None, flags: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        files = input_files(path, CLIP_SUFFIXES)
        for start in range(0, len(files), runner.batch_size):
            chunk = files[start : start + runner.batch_size]
            clips = [read_clip(file, layout, bodies) for file in chunk]
            windows = zip(
                clips, *cropping.windows(np.array([len(clip) for clip in clips]), None), strict=True
            )
            batch = cropping.resize([clip[first:last] for clip, first, last in windows]).to(runner.device)
            results = describe(runner(functools.partial(_output, config), batch))
            yield from ({"input": str(file)} | result for file, result in zip(chunk, results, strict=True))

    metadata = {"frames": cropping.frames, "centre_joint": layout.centre, "eval_share": cropping.eval_share}
    return {
        "optimizer": recipe.optimizer(config),
        "example": example,
        "predict": predict,
        "export": Export(
            functools.partial(_output, config),
            lambda key, size: {"clips": example(key, size)["clip"]},
            [output],
            metadata | ({"classes": spec["classes"]} if output == "logits" else {}),
        ),
        # Upstream stores a gate in every block.
        "spare": (
            "predictor.*.gate.*",
            "decoder.*.gate.*",
            *["encoder.*.gate.*"] * (config.model.mode == "coupling"),
        ),
    }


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
            hidden = masking.hidden_mask(choose_visible(_input(config, clips), rng.key(row)[None]), grid[0])
            hidden = hidden.repeat_interleave(patch[0], 1).repeat_interleave(patch[1], 2)
            tiles.append(
                Tile(
                    pictures.strip(clips[0], layout_of(config), min(10, grid[0]), hidden),
                    name_of(source, row),
                )
            )
        return [gallery("Training clips, with the masked joints in orange", tiles)]

    def evaluate(runner: Runner, data: Data, split: str) -> dict[str, float]:
        known, asked = (_collect(config, runner, data.splits[name]) for name in ("neighbours", split))
        variance, mean = torch.var_mean(known["output"], 0, correction=0)
        keys, queries = (
            nn.functional.normalize((x["output"] - mean) / (variance + 1e-6).sqrt()) for x in (known, asked)
        )
        nearest = torch.cat([(rows @ keys.T).argmax(1) for rows in queries.split(1024)])
        return {
            "nearest_top1": 100 * float((known["label"][nearest] == asked["label"]).double().mean()),
            "count": len(nearest),
        }

    teacher = Average(options.teacher_decay, rule=optim.matching("encoder.*"), for_inference=False)
    return Task(
        model=functools.partial(Pretrainer, config.model, grid),
        loss=loss,
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, average=teacher),
        augment=lambda batch, context: batch | {"clip": _input(config, batch["clip"], context.keys)},
        evaluate=evaluate,
        adapt=lambda weights: with_time_steps(weights.tensors, grid[0]),
        figures=figures,
        fresh=("head.*", "predictor.*", "decoder.*", "mask_token"),
        **_shared(
            config, spec, "embedding", lambda features: [{"embedding": row} for row in features.tolist()]
        ),
    )


def _clips_of(source: Source) -> Clips:
    assert isinstance(source, Clips | Subset)
    return source if isinstance(source, Clips) else _clips_of(source.source)


def _classification(config: ConfigDict, spec: Spec) -> Task:
    options, classes, grid, stage = config.augment, spec["classes"], configs.grid(config), config.train.stage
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
            _input(config, batch["clip"], context.keys), targets, batch["weight"], context.key
        )
        return batch | {"clip": clips, "target": targets}

    def evaluate(runner: Runner, data: Data, split: str) -> dict[str, Any]:
        found, clips = _collect(config, runner, data.splits[split]), _clips_of(data.splits[split])
        scores = {
            "id": np.array([clips.sample_id(row) for row in found["row"].tolist()]),
            "label": found["label"].numpy(),
            "logits": found["output"].numpy(),
            "classes": np.array(classes),
        }
        logits, labels = found["output"], found["label"]
        scored = classify.example_scores(logits, labels)
        drawing = functools.partial(classify.mistakes, split, data.splits[split], scored, classes, show)
        return classify.score_logits(logits, labels, classes) | scores | {"mistakes": drawing}

    def show(batch: Batch) -> list[Tile]:
        strips = (pictures.strip(clip, layout_of(config), 4) for clip in batch["clip"])
        return [Tile(strip, classes[label]) for strip, label in zip(strips, batch["label"], strict=True)]

    frozen = config.train.freeze if stage == "finetune" else ("encoder.*", *config.train.freeze)
    return Task(
        model=functools.partial(Classifier, config.model, grid, len(classes), probe=stage == "probe"),
        loss=lambda model, batch, context: classify.training_terms(
            model(batch["clip"]), batch["target"], batch
        ),
        recipe=Recipe.from_config(config, spec["examples"], drop_last=True, freeze=frozen),
        augment=augment,
        evaluate=evaluate,
        example_loss=lambda model, batch: losses.cross_entropy(
            _output(config, model, batch["clip"]), batch["label"]
        ),
        show=show,
        best=(Best("top1"),),
        adapt=lambda weights: with_time_steps(
            {n: x for n, x in weights.tensors.items() if n.startswith("encoder.")}, grid[0]
        ),
        fresh=("head.*",),
        **_shared(config, spec, "logits", lambda logits: classify.describe(logits, classes)),
    )


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task of `train.stage`. The spec has "examples" and "classes"."""
    configs.check(config)
    return (_pretraining if config.train.stage == "pretrain" else _classification)(
        config, default_spec(config) | (spec or {})
    )
