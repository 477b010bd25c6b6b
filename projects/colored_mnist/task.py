"""A perceptron under the IRM or V-REx penalty, as a `Task`."""

import functools

import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, metrics, optim, rng
from core.config import at_least, one_of
from core.data import Batch, Spec
from core.task import Context, Evaluation, Recipe, Task

cross_entropy = functools.partial(nn.functional.binary_cross_entropy_with_logits, reduction="none")


class Perceptron(nn.Module):
    """uint8 images [B, 2, 14, 14] → logits [B], through two hidden layers."""

    def __init__(self, width: int, grey: bool) -> None:
        super().__init__()
        inputs = 14 * 14 * (1 if grey else 2)
        first, second, last = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, 1)
        for layer in (first, second, last):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.grey, self.layers = grey, nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True), last)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.flatten(2).to(next(self.parameters()).dtype) / 255
        return self.layers(pixels.sum(1) if self.grey else pixels.flatten(1))[:, 0]


def scores(logits: Tensor, batch: Batch) -> metrics.Terms:
    """The cross-entropy as "risk", and the accuracy in percent as "top1"."""
    risk, right = cross_entropy(logits, batch["label"].to(logits.dtype)), (logits > 0) == batch["label"]
    weight = batch["weight"]
    return {"risk": metrics.weighted(risk, weight), "top1": metrics.weighted(100.0 * right, weight)}


def objective(options: ConfigDict, model: nn.Module, batch: Batch, context: Context) -> metrics.Terms:
    """J = (mean_e R_e + l2 · Σθ² + λ · penalty) / max(1, λ), with R_e an environment's mean cross-entropy."""
    logits = losses.full_precision(model(batch["image"]))
    labels, weight = batch["label"].to(logits.dtype), batch["weight"]
    environments = torch.stack([batch["environment"] == 0, batch["environment"] == 1], 1) * weight[:, None]
    risks, present = losses.environment_means(cross_entropy(logits, labels), environments)
    if options.penalty == "irm":
        penalty = losses.irm_penalty(cross_entropy, logits, labels, environments=environments)
    else:
        penalty = losses.variance_penalty(cross_entropy(logits, labels), environments)
    strength = torch.full_like(penalty, options.weight).masked_fill(context.clock.step < options.delay, 1)
    decay = options.l2 * sum(param.square().sum() for param in model.parameters())
    total = (risks.sum() / present.sum() + decay + strength * penalty) / strength.clamp(min=1)
    shared = {"loss": metrics.weighted(total, weight), "penalty": metrics.weighted(penalty, weight)}
    return shared | scores(logits, batch)


def example(key: Tensor, size: int) -> Batch:
    """Random pixels and labels."""
    images, labels = rng.randint(key, 256, (size, 2, 14, 14)).byte(), rng.bernoulli(key, 0.5, (size,))
    return {"image": images, "label": labels, "environment": torch.arange(size) % 2}


def build(config: ConfigDict, spec: Spec | None = None) -> Task:
    """The task for a config. The spec has the number of training "examples"."""
    one_of(config, "loss.penalty", ("irm", "vrex"))
    at_least(config, 0, "loss.l2", "loss.weight", "loss.delay", "data.synthetic_digits")
    at_least(config, 1, "model.width")
    return Task(
        model=functools.partial(Perceptron, config.model.width, config.model.grey),
        loss=functools.partial(objective, config.loss),
        optimizer=optim.adam(config.optim.lr),
        recipe=Recipe.from_config(config, (spec or {}).get("examples", 50_000)),
        example=example,
        evaluate=lambda runner, data, split: Evaluation(
            runner.means(lambda model, batch: scores(model(batch["image"]), batch), data.splits[split])
        ),
        example_loss=lambda model, batch: cross_entropy(model(batch["image"]), batch["label"].float()),
    )
