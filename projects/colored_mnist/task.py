"""An MLP under an invariance penalty, as a `Task`."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import optim, rng
from core.data import Batch, Spec
from core.metrics import Terms
from core.reporting import Tile, thumbnail
from core.robust import Robust
from core.task import Recipe, Task
from projects.colored_mnist import configs
from projects.colored_mnist.losses import cross_entropy, judge, objective, scores
from projects.colored_mnist.model import SIDE, Perceptron

_MNIST_TRAIN_SIZE = 50_000


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has the number of training "examples"."""
    configs.check(config)
    examples = (spec or {}).get("examples", _MNIST_TRAIN_SIZE)
    loss, inference = config.loss, config.robust
    robust = Robust(
        loss.penalty,
        weight=loss.weight,
        delay=loss.delay,
        delay_unit="step",
        early_weight=1.0,
        inference=inference.infer,
        inference_share=inference.infer_share,
    )
    fields = robust.task_fields(judge, {"loss.weight": 0.0, "loss.delay": 0, "robust.infer": ""})
    fields["whole_batches"] = loss.weight > 0 or loss.delay > 0
    return Task(
        model=functools.partial(Perceptron, config.model.width, config.model.grey),
        loss=functools.partial(objective, robust, loss.l2),
        optimizer=optim.adam(config.optim.lr),
        recipe=Recipe.from_config(config, examples),
        example=example,
        evaluate=lambda runner, data, split: runner.means(score, data.splits[split]),
        example_loss=lambda model, batch: cross_entropy(model(batch["image"]), batch["label"]),
        show=show,
        **fields,
    )


def score(model: nn.Module, batch: Batch) -> Terms:
    """The `scores` of a batch."""
    return scores(model(batch["image"]), batch)


def show(batch: Batch) -> list[Tile]:
    """Each digit in red or green, with its label and its environment."""
    tiles = []
    for image, label, environment in zip(batch["image"], batch["label"], batch["environment"], strict=True):
        no_blue = torch.zeros_like(image[:1])
        pixels = thumbnail(torch.cat([image, no_blue]))
        tiles.append(Tile(pixels, f"{int(label)}, in environment {int(environment)}"))
    return tiles


def example(key: Tensor, size: int) -> Batch:
    """A batch of random pixels and labels."""
    return {
        "image": rng.randint(key, 256, (size, 2, SIDE, SIDE)).byte(),
        "label": rng.bernoulli(key, 0.5, (size,)),
        "environment": torch.arange(size) % 2,
    }
