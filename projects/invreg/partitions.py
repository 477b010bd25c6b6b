"""Partition learning: two small tasks that split the identities into environments, given their embeddings."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, metrics, optim, rng
from core.data import ArraySource, Batch, Data, Draw
from core.data.cache import take_rows
from core.inference import Runner
from core.metrics import Terms
from core.state import State
from core.task import Context, Recipe, Task
from core.train import Observer, fit, init_state
from projects.invreg.partition_objective import PartitionObjective

_log = logging.getLogger(__name__)
_FULL_BATCH, _ENOUGH_UPDATES = 2048, 10


class Partners:
    """A source of pairs of one identity: "features" [B, 2, D], "label" [B], and "paired" [B].

    An epoch shows every row, and pairs them anew. An identity's only row is repeated, with "paired" false.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self.features, self._by_identity = features, np.argsort(labels, kind="stable")
        self._sizes = np.bincount(labels)
        slots = (self._sizes + 1) // 2
        self._first_row, self._first_slot = self._sizes.cumsum() - self._sizes, slots.cumsum() - slots
        self._length = int(slots.sum())

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        assert draw is not None
        labels = np.searchsorted(self._first_slot, indices, "right") - 1
        sizes = self._sizes[labels, None]
        keys = rng.fold(draw.epoch_key, torch.from_numpy(labels))
        start, stride = np.hsplit(rng.randint(keys, torch.from_numpy(sizes), (2,)).numpy(), 2)
        # start + stride · k visits each of an identity's rows once, if the stride is coprime to their number.
        stride = np.where(np.gcd(stride, sizes) == 1, stride, 1)
        places = 2 * (indices - self._first_slot[labels])[:, None] + np.arange(2)
        rows = self._by_identity[self._first_row[labels, None] + (start + stride * places) % sizes]
        features = take_rows(self.features, rows.ravel()).reshape(*rows.shape, -1)
        columns = {"features": features, "label": labels, "paired": sizes[:, 0] > 1}
        return {name: torch.from_numpy(column) for name, column in columns.items()}

    def identity(self) -> bytes:
        return self._by_identity.tobytes()


def _rows(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The features [2B, D], labels and weights of a batch of pairs."""
    weight = torch.stack([batch["weight"], batch["weight"] * batch["paired"]], 1)
    return batch["features"].flatten(0, 1), batch["label"].repeat_interleave(2), weight.flatten()


class Projection(nn.Module):
    """Embeddings [B, D] → L2 normalisation → a two-layer perceptron → [B, size]."""

    def __init__(self, embedding_size: int, size: int = 128) -> None:
        super().__init__()
        first, second = nn.Linear(embedding_size, embedding_size), nn.Linear(embedding_size, size)
        for layer in (first, second):
            nn.init.xavier_normal_(layer.weight, gain=2)
            nn.init.zeros_(layer.bias)
        self.head = nn.Sequential(first, nn.ReLU(), second)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.head(nn.functional.normalize(embeddings))


class _Partition(nn.Module):
    def __init__(self, identities: int, environments: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(nn.init.normal_(torch.empty(identities, environments)))


def batch_size(config: ConfigDict, images: int) -> int:
    """Rows in a batch of either task. By default it leaves an epoch ten updates or more."""
    return config.partition.batch_size or min(_FULL_BATCH, max(16, images // _ENOUGH_UPDATES))


def _stage(
    settings: ConfigDict,
    model: Callable[[], nn.Module],
    loss: Callable[..., Terms],
    width: int,
    pairs: int,
    rows: int,
) -> Task:
    def example(key: Tensor, size: int) -> Batch:
        features, paired = rng.normal(key, (size, 2, width)), torch.ones(size, dtype=torch.bool)
        return {
            "features": features,
            "label": rng.randint(key, max(2, pairs // 4), (size,)),
            "paired": paired,
        }

    schedule = optim.schedules.step_decay(settings.milestones, settings.lr_factor, "whole_epoch")
    recipe = Recipe(pairs, settings.epochs, min(pairs, rows // 2), drop_last=True)
    return Task(model, loss, optim.adam(settings.lr, schedule), recipe, example)


def projection_task(config: ConfigDict, width: int, pairs: int, rows: int) -> Task:
    """Trains a `Projection` of `width` features on `pairs` `Partners`, in batches of `rows`."""

    def loss(model: nn.Module, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _rows(batch)
        return {
            "loss": losses.supervised_contrastive(
                model(features), labels, weight, config.partition.temperature
            )
        }

    return _stage(
        config.projection, lambda: Projection(width, config.projection.size), loss, width, pairs, rows
    )


def partition_task(config: ConfigDict, identities: int, pairs: int, rows: int, environments: int = 0) -> Task:
    """Learns the logits [identities, E] of a partition from projected `Partners`.

    E is by default the config's.
    """
    settings = config.partition
    objective = PartitionObjective(
        **{f.name: settings[f.name] for f in dataclasses.fields(PartitionObjective)}
    )

    def loss(model: Any, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _rows(batch)
        return {"loss": metrics.weighted(objective(model.logits, features, labels, weight).objective, weight)}

    return _stage(
        settings,
        lambda: _Partition(identities, environments or settings.environments),
        loss,
        config.projection.size,
        pairs,
        rows,
    )


@dataclasses.dataclass
class _Log(Observer):
    name: str
    epochs: int
    keeps_states = False

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Any) -> None:
        epoch = int(state["epoch"]) + 1
        line = f"  {self.name}, epoch {epoch}/{self.epochs}: loss {metrics['train/epoch_loss']:.4g}"
        _log.info(line, extra={"file_only": 1 < epoch < self.epochs})


def learn_partition(
    config: ConfigDict,
    embeddings: np.ndarray,
    labels: np.ndarray,
    identities: int,
    *,
    key: Tensor,
    scratch: Path,
    device: torch.device,
    environments: int = 0,
) -> Tensor:
    """Logits [identities, E] from `embeddings` [N, D] and `labels` [N]. All processes call it together."""
    rows = batch_size(config, len(labels))
    if config.partition.batch_size and len(labels) < _ENOUGH_UPDATES * rows:
        _log.warning(
            "With partition.batch_size=%d, an epoch over %d images has too few updates to find a partition. "
            "0 derives a size that has enough.",
            rows,
            len(labels),
        )

    def train(name: str, task: Task, source: Partners) -> State:
        state = init_state(task, int(rng.fold(key, name)) % 2**63, device=device)
        return fit(task, state, Data({"train": source}), observer=_Log(name, task.recipe.epochs))

    source = Partners(embeddings, labels)
    first = projection_task(config, embeddings.shape[1], len(source), rows)
    # The projection is frozen from here on, so it runs once instead of once an epoch.
    projector = Runner(first.model, train("Projection", first, source), _FULL_BATCH)
    projected = projector.store(
        lambda model, batch: model(batch["x"]), ArraySource(x=embeddings), scratch / "projected"
    )
    second = partition_task(config, identities, len(source), rows, environments)
    return train("Partition", second, Partners(projected, labels))["params"]["logits"]
