"""Partition learning: splits the identities into environments, given the embedding of every image.

It has two stages, each a small task for the core's `fit`:

1. A `Projection` of the embeddings is trained with the supervised contrastive loss.
2. With that frozen, the partition's logits are trained on `PartitionObjective`.

N is the number of images, D the embedding size, C the number of identities and E that of the environments.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from core import losses, metrics, optim, rng
from core.data import ArraySource, Batch, Data, Draw
from core.data.cache import take_rows
from core.inference import Runner
from core.metrics import Terms
from core.state import State
from core.task import Context, Recipe, Task
from core.train import Observer, fit, init_state
from projects.invreg.losses.partition_objective import PartitionObjective

_log = logging.getLogger(__name__)
_FULL_BATCH = 2048
_LEAST_BATCH = 16
_ENOUGH_UPDATES = 10  # In an epoch. With fewer, a partition stays near chance.
_XAVIER_GAIN = 2


@dataclasses.dataclass(frozen=True)
class StageSchedule:
    """How one stage trains with Adam. Its learning rate is multiplied by `lr_factor` at each milestone."""

    epochs: int
    lr: float
    milestones: Sequence[int]
    lr_factor: float


@dataclasses.dataclass(frozen=True)
class PartitionOptions:
    """How a partition is learned.

    Attributes:
        projection, partition: The schedules of the two stages.
        projection_size: The size of a projected feature.
        objective: That of the second stage. The first uses its temperature.
        batch_size: Images over all processes, in both stages. 0 derives it from the size of the data.
    """

    projection: StageSchedule
    partition: StageSchedule
    projection_size: int
    objective: PartitionObjective
    batch_size: int = 0


class Partners:
    """A source of pairs of images of one identity, so that every example in a batch has a positive.

    An epoch shows every image, and pairs them anew. A batch has "features" [B, 2, D], "label" [B], and
    "paired" [B], which is false where an identity's only image stands in both places.

    Args:
        features: [N, D], which may be mapped from a file.
        labels: [N], in any order.
    """

    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self.features = features
        self._rows_by_identity = np.argsort(labels, kind="stable")
        self._image_counts = np.bincount(labels)
        pair_counts = (self._image_counts + 1) // 2
        self._first_image = self._image_counts.cumsum() - self._image_counts
        self._first_pair = pair_counts.cumsum() - pair_counts
        self._length = int(pair_counts.sum())

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        assert draw is not None
        labels = np.searchsorted(self._first_pair, indices, "right") - 1
        counts = self._image_counts[labels, None]

        # This epoch's order of an identity's images is start + stride · k, modulo their number.
        # That visits each image once, if the stride is coprime to the number.
        keys = rng.fold(draw.epoch_key, torch.from_numpy(labels))
        start, stride = np.hsplit(rng.randint(keys, torch.from_numpy(counts), (2,)).numpy(), 2)
        stride = np.where(np.gcd(stride, counts) == 1, stride, 1)

        pair_numbers = indices - self._first_pair[labels]
        k = 2 * pair_numbers[:, None] + np.arange(2)
        image_numbers = (start + stride * k) % counts
        rows = self._rows_by_identity[self._first_image[labels, None] + image_numbers]
        features = take_rows(self.features, rows.ravel()).reshape(len(rows), 2, -1)
        return {
            "features": torch.from_numpy(features),
            "label": torch.from_numpy(labels),
            "paired": torch.from_numpy(counts[:, 0] > 1),
        }

    def identity(self) -> bytes:
        return self._rows_by_identity.tobytes()


def _unpaired(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The features [2B, D], labels [2B] and weights [2B] of a batch. A repeated image counts as padding."""
    weight = torch.stack([batch["weight"], batch["weight"] * batch["paired"]], 1)
    return batch["features"].flatten(0, 1), batch["label"].repeat_interleave(2), weight.flatten()


class Projection(nn.Module):
    """Embeddings [B, D] → L2 normalisation → a two-layer perceptron → [B, size]."""

    def __init__(self, embedding_size: int, size: int = 128) -> None:
        super().__init__()
        first = nn.Linear(embedding_size, embedding_size)
        second = nn.Linear(embedding_size, size)
        for layer in (first, second):
            nn.init.xavier_normal_(layer.weight, gain=_XAVIER_GAIN)
            nn.init.zeros_(layer.bias)
        self.head = nn.Sequential(first, nn.ReLU(), second)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.head(nn.functional.normalize(embeddings))


class _Partition(nn.Module):
    def __init__(self, identities: int, environments: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(nn.init.normal_(torch.empty(identities, environments)))


def projection_task(options: PartitionOptions, embedding_size: int, pairs: int, batch_size: int) -> Task:
    """The first stage, on so many `pairs` of `Partners`, in batches of `batch_size` images."""

    def model() -> Projection:
        return Projection(embedding_size, options.projection_size)

    def loss(model: Projection, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _unpaired(batch)
        temperature = options.objective.temperature
        return {"loss": losses.supervised_contrastive(model(features), labels, weight, temperature)}

    return _stage_task(model, loss, options.projection, embedding_size, pairs, batch_size)


def partition_task(
    options: PartitionOptions, identities: int, pairs: int, batch_size: int, environments: int = 2
) -> Task:
    """The second stage, whose only parameter is "logits" [identities, environments].

    It trains on so many `pairs` of projected `Partners`, in batches of `batch_size` images.
    """

    def model() -> _Partition:
        return _Partition(identities, environments)

    def loss(model: _Partition, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _unpaired(batch)
        parts = options.objective(model.logits, features, labels, weight)
        return {"loss": metrics.weighted(parts.objective, weight)}

    return _stage_task(model, loss, options.partition, options.projection_size, pairs, batch_size)


def _stage_task(
    model: Callable[[], nn.Module],
    loss: Callable[..., Terms],
    schedule: StageSchedule,
    feature_size: int,
    pairs: int,
    batch_size: int,
) -> Task:
    def example(key: Tensor, size: int) -> Batch:
        return {
            "features": rng.normal(key, (size, 2, feature_size)),
            "label": rng.randint(key, max(2, pairs // 4), (size,)),
            "paired": torch.ones(size, dtype=torch.bool),
        }

    decay = optim.schedules.step_decay(schedule.milestones, schedule.lr_factor, "whole_epoch")
    recipe = Recipe(pairs, schedule.epochs, batch_size=min(pairs, batch_size // 2), drop_last=True)
    return Task(model, loss, optim.adam(schedule.lr, decay), recipe, example)


@dataclasses.dataclass
class _LossLog(Observer):
    """Logs each epoch's loss to the file, and the first and the last to the console too."""

    name: str
    epochs: int
    keeps_states = False

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        epoch = int(state["epoch"]) + 1
        line = f"  {self.name}, epoch {epoch}/{self.epochs}: loss {metrics['train/epoch_loss']:.4g}"
        _log.info(line, extra={"file_only": 1 < epoch < self.epochs})


def _batch_size(requested: int, images: int) -> int:
    if not requested:
        return min(_FULL_BATCH, max(_LEAST_BATCH, images // _ENOUGH_UPDATES))
    if images < _ENOUGH_UPDATES * requested:
        _log.warning(
            "With partition.batch_size=%d, an epoch over %d images has too few updates to find a partition. "
            "0 derives a size that has enough.",
            requested,
            images,
        )
    return requested


def learn_partition(
    options: PartitionOptions,
    embeddings: np.ndarray,
    labels: np.ndarray,
    identities: int,
    *,
    key: Tensor,
    scratch: Path,
    device: torch.device,
    environments: int = 2,
) -> Tensor:
    """Runs both stages from fresh weights. All processes call it together.

    Args:
        embeddings: [N, D], of every training image.
        labels: [N], each image's identity.
        identities: C.
        key: Seeds both stages.
        scratch: A folder that all processes share, for the projected features.
        environments: E.

    Returns:
        Logits [C, E]. An identity belongs to the environment of its largest one.
    """
    batch_size = _batch_size(options.batch_size, len(labels))

    def train(name: str, task: Task, source: Partners) -> State:
        seed = int(rng.fold(key, name)) % 2**63
        state = init_state(task, seed, device=device)
        return fit(task, state, Data({"train": source}), observer=_LossLog(name, task.recipe.epochs))

    def project(model: Projection, batch: Batch) -> Tensor:
        return model(batch["x"])

    source = Partners(embeddings, labels)
    first_task = projection_task(options, embeddings.shape[1], len(source), batch_size)
    first_state = train("Projection", first_task, source)

    # The projection is frozen from here on, so it runs once instead of once an epoch.
    runner = Runner(first_task.blueprint, first_state, _FULL_BATCH)
    projected = runner.store(project, ArraySource(x=embeddings), scratch / "projected")

    second_task = partition_task(options, identities, len(source), batch_size, environments)
    second_state = train("Partition", second_task, Partners(projected, labels))
    return second_state["params"]["logits"]
