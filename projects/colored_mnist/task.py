"""An MLP under the IRM or V-REx penalty, as a `Task`."""

import dataclasses
import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, metrics, optim, rng
from core.config import at_least, one_of
from core.data import Batch, Data, Spec
from core.inference import Runner
from core.metrics import Terms
from core.reporting import Tile, thumbnail
from core.task import Context, Evaluation, Recipe, Task

_SIDE = 14
_MNIST_TRAIN_SIZE = 50_000

cross_entropy = functools.partial(nn.functional.binary_cross_entropy_with_logits, reduction="none")


class Perceptron(nn.Module):
    """uint8 images [B, 2, 14, 14] → logits [B], through two hidden layers. `grey` adds the two channels."""

    def __init__(self, width: int, grey: bool) -> None:
        super().__init__()
        self.grey = grey
        channels = 1 if grey else 2
        self.layers = nn.Sequential(
            nn.Linear(channels * _SIDE * _SIDE, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, 1),
        )
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> Tensor:
        dtype = next(self.parameters()).dtype
        pixels = images.flatten(2).to(dtype) / 255
        inputs = pixels.sum(1) if self.grey else pixels.flatten(1)
        return self.layers(inputs)[:, 0]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss J = (mean_e R_e + l2 · Σθ² + λ · penalty) / max(1, λ) of Arjovsky et al. (2019).

    R_e is the mean cross-entropy in the training environment e.

    Attributes:
        penalty: "irm" is mean_e (dR_e/dw)², for a multiplier w = 1 of the logits. "vrex" is the variance of
            the R_e (Krueger et al., 2021).
        weight: λ.
        delay: The steps at the start during which λ is 1.
    """

    penalty: str
    weight: float
    delay: int
    l2: float

    def __call__(self, model: nn.Module, batch: Batch, context: Context) -> Terms:
        logits = losses.full_precision(model(batch["image"]))
        labels = batch["label"].to(logits.dtype)
        membership = torch.stack([batch["environment"] == 0, batch["environment"] == 1], 1)
        environments = membership * batch["weight"][:, None]  # Padding is in neither.

        risks, is_present = losses.environment_means(cross_entropy(logits, labels), environments)
        risk = risks.sum() / is_present.sum()
        if self.penalty == "irm":
            penalty = losses.irm_penalty(cross_entropy, logits, labels, environments=environments)
        else:
            penalty = losses.variance_penalty(cross_entropy(logits, labels), environments)
        weight = torch.full_like(penalty, self.weight).masked_fill(context.clock.step < self.delay, 1)
        decay = self.l2 * sum(param.square().sum() for param in model.parameters())
        total = (risk + decay + weight * penalty) / weight.clamp(min=1)

        terms = {
            "loss": metrics.weighted(total, batch["weight"]),
            "penalty": metrics.weighted(penalty, batch["weight"]),
        }
        return terms | scores(logits, batch)


def scores(logits: Tensor, batch: Batch) -> Terms:
    """From logits [B]: the cross-entropy as "risk", and the accuracy in percent as "top1"."""
    risk = cross_entropy(logits, batch["label"].to(logits.dtype))
    is_correct = (logits > 0) == batch["label"]
    return {
        "risk": metrics.weighted(risk, batch["weight"]),
        "top1": metrics.weighted(100 * is_correct.float(), batch["weight"]),
    }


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
        "image": rng.randint(key, 256, (size, 2, _SIDE, _SIDE)).byte(),
        "label": rng.bernoulli(key, 0.5, (size,)),
        "environment": torch.arange(size) % 2,
    }


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has the number of training "examples"."""
    one_of(config, "loss.penalty", ("irm", "vrex"))
    at_least(config, 0, "loss.l2", "loss.weight", "loss.delay", "data.synthetic_digits")
    at_least(config, 1, "model.width")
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
