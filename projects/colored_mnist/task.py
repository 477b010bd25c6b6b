"""An MLP under the IRM or V-REx penalty, as a `Task`."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import optim, rng
from core.data import Batch, Data, Spec
from core.inference import Runner
from core.metrics import Terms
from core.reporting import Tile, thumbnail
from core.task import Evaluation, Recipe, Task
from projects.colored_mnist import configs
from projects.colored_mnist.losses import Objective, cross_entropy, scores
from projects.colored_mnist.model import SIDE, Perceptron

_MNIST_TRAIN_SIZE = 50_000


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has the number of training "examples"."""
    configs.check(config)
    examples = (spec or {}).get("examples", _MNIST_TRAIN_SIZE)
    return Task(
        model=functools.partial(Perceptron, config.model.width, config.model.grey),
        loss=Objective(config.loss.penalty, config.loss.weight, config.loss.delay, config.loss.l2),
        optimizer=optim.adam(config.optim.lr),
        recipe=Recipe.from_config(config, examples),
        example=example,
        evaluate=evaluate,
        example_loss=example_loss,
        show=show,
    )


def evaluate(runner: Runner, data: Data, split: str) -> Evaluation:
    """The means of `scores` over a split."""

    def score(model: nn.Module, batch: Batch) -> Terms:
        return scores(model(batch["image"]), batch)

    return Evaluation(runner.means(score, data.splits[split]))


def example_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Each example's cross-entropy [B]."""
    return cross_entropy(model(batch["image"]), batch["label"].float())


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
