"""Partition learning: between epochs, splits the identities into environments by their images' embeddings.

`spread` has our own method. That of upstream has two stages, each a small task for the core's `fit`:

1. A `Projection` of the embeddings is trained with the supervised contrastive loss.
2. With that frozen, the partition's logits are trained on `partition_objective`.

N is the number of images, D the embedding size, C the number of identities and E that of the environments.
`losses.invariance` describes how the training state holds the partitions.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, metrics, optim, rng
from core.data import ArraySource, Batch, Data, Draw
from core.data.cache import take_rows
from core.data.sampling import labels_of
from core.inference import Runner
from core.metrics import Terms
from core.reporting import Html, table, titled
from core.state import State, replace
from core.task import Context, EpochEnd, Recipe, Task
from core.train import Observer, fit, init_state
from core.tree import Params
from projects.invreg.data.spec import FaceSpec, decode
from projects.invreg.losses.partition_objective import partition_objective
from projects.invreg.model import FaceModel
from projects.invreg.task.spread import spread_partition

_log = logging.getLogger(__name__)
_FULL_BATCH = 2048
_LEAST_BATCH = 16
_ENOUGH_UPDATES = 10  # In an epoch. With fewer, a partition stays near chance.
_XAVIER_GAIN = 2
_UNUSED_ENVIRONMENT = -1e9  # Pads the logits of a partition that has fewer environments than another.


def _environments_each(options: ConfigDict) -> Sequence[int]:
    return options.environments_each or [options.environments] * len(options.at_epochs)


def initial_partitions(config: ConfigDict, spec: FaceSpec) -> Params:
    """The state's extras at the first step: the spec's given partitions, and room for those to be learned."""
    given = [torch.from_numpy(decode(text)) for text in spec.get("given_partitions", ())]
    # A task that is built without its data does not have the given partitions, and may then have none.
    sizes = [*(int(x.max()) + 1 for x in given), *_environments_each(config.partition)] or [2]
    partitions = torch.zeros(len(sizes), spec["identities"], max(sizes))
    for slot, environments in enumerate(given):
        partitions[slot].scatter_(1, environments[:, None], 1.0)
    return {"partitions": partitions, "active": torch.arange(len(sizes)) < len(given)}


def after_epoch(config: ConfigDict, state: State, end: EpochEnd) -> State:
    """Learns the next partition once its epoch has come. Nothing is learned after the run's last epoch."""
    at_epochs = config.partition.at_epochs
    active = state["extras"]["active"].clone()
    slot = int(active.sum())
    number = slot - (len(active) - len(at_epochs))  # The given partitions come first.
    epochs_done = float(end.clock.epoch) if end.clock else end.epoch + 1
    if not (0 <= number < len(at_epochs) and at_epochs[number] <= epochs_done < config.train.epochs):
        return state

    source = end.data.splits["train"]
    _log.info("Learning partition %d of %d from %s images.", number + 1, len(at_epochs), f"{len(source):,}")
    partitions = state["extras"]["partitions"].clone()
    embeddings = end.runner.store(FaceModel.embed, source, end.scratch / "embeddings")
    labels, identities = labels_of(source), partitions.shape[1]
    if config.partition.method == "spread":
        environments = torch.from_numpy(spread_partition(embeddings, labels, identities))
        logits = nn.functional.one_hot(environments, 2).to(partitions)
    else:
        shape = (identities, _environments_each(config.partition)[number])
        key = rng.key(state["seed"], "partition", number)
        logits = learn_partition(config, embeddings, labels, shape, key, end.scratch, partitions.device)
    sizes, agreed = _describe(logits, end.data)
    _log.info("Its environments have %s identities.", " and ".join(f"{size:,}" for size in sizes))
    if agreed:
        _log.info("It agrees with the known groups on %.1f%% of them (adjusted Rand index %.2f).", *agreed)

    partitions[slot] = _UNUSED_ENVIRONMENT
    partitions[slot, :, : logits.shape[1]] = logits
    active[slot] = True
    return replace(state, extras={"partitions": partitions, "active": active})


def learn_partition(
    config: ConfigDict,
    embeddings: np.ndarray,
    labels: np.ndarray,
    shape: tuple[int, int],
    key: Tensor,
    scratch: Path,
    device: torch.device,
) -> Tensor:
    """Runs both stages from fresh weights, and gives the partition's logits. All processes call it together.

    Args:
        embeddings, labels: Every training image's embedding [N, D] and identity [N].
        shape: That of the logits, (C, E).
        key: Seeds both stages.
        scratch: A folder that all processes share, for the projected features.
    """
    batch_size = config.partition.batch_size
    if len(labels) < _ENOUGH_UPDATES * batch_size:
        _log.warning(
            f"With partition.batch_size={batch_size}, an epoch over {len(labels)} images has too few updates "
            "to find a partition. 0 derives a size that has enough."
        )
    batch_size = batch_size or min(_FULL_BATCH, max(_LEAST_BATCH, len(labels) // _ENOUGH_UPDATES))

    def train(name: str, task: Task, source: Partners) -> State:
        state = init_state(task, int(rng.fold(key, name)) % 2**63, device=device)
        return fit(task, state, Data({"train": source}), observer=_LossLog(name, task.recipe.epochs))

    source = Partners(embeddings, labels)
    projection = projection_task(config, len(source), batch_size)
    # The projection is frozen from here on, so it runs once instead of once an epoch.
    runner = Runner(projection.blueprint, train("Projection", projection, source), _FULL_BATCH)
    projected = runner.store(lambda model, x: model(x["x"]), ArraySource(x=embeddings), scratch / "projected")

    partition = partition_task(config, shape, len(source), batch_size)
    return train("Partition", partition, Partners(projected, labels))["params"]["logits"]


def projection_task(config: ConfigDict, pairs: int, batch_size: int) -> Task:
    """The first stage, on so many `pairs` of `Partners`, in batches of `batch_size` images."""

    def loss(model: Projection, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _unpaired(batch)
        temperature = config.partition.temperature
        return {"loss": losses.supervised_contrastive(model(features), labels, weight, temperature)}

    model = functools.partial(Projection, config.model.embedding_size, config.projection.size)
    return _stage_task(config.projection, model, loss, config.model.embedding_size, pairs, batch_size)


def partition_task(config: ConfigDict, shape: tuple[int, int], pairs: int, batch_size: int) -> Task:
    """The second stage, on projected `Partners`. Its only parameter is "logits", of the `shape` (C, E)."""

    def model() -> nn.Module:
        return nn.ParameterDict({"logits": nn.init.normal_(torch.empty(shape))})

    def loss(model: nn.ParameterDict, batch: Batch, context: Context) -> Terms:
        features, labels, weight = _unpaired(batch)
        parts = partition_objective(config.partition, model["logits"], features, labels, weight)
        return {"loss": metrics.weighted(parts.objective, weight)}

    return _stage_task(config.partition, model, loss, config.projection.size, pairs, batch_size)


def _stage_task(
    options: ConfigDict, model: Callable, loss: Callable, width: int, pairs: int, batch_size: int
) -> Task:
    """Trains with Adam on features of this `width`. `options` are the stage's section of the config."""

    def example(key: Tensor, size: int) -> Batch:
        return {
            "features": rng.normal(key, (size, 2, width)),
            "label": rng.randint(key, max(2, pairs // 4), (size,)),
            "paired": torch.ones(size, dtype=torch.bool),
        }

    decay = optim.schedules.step_decay(options.milestones, options.lr_factor, "whole_epoch")
    recipe = Recipe(pairs, options.epochs, batch_size=min(pairs, batch_size // 2), drop_last=True)
    return Task(model, loss, optim.adam(options.lr, decay), recipe, example)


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

    def __init__(self, embedding_size: int, size: int) -> None:
        super().__init__()
        first = nn.Linear(embedding_size, embedding_size)
        second = nn.Linear(embedding_size, size)
        for layer in (first, second):
            nn.init.xavier_normal_(layer.weight, gain=_XAVIER_GAIN)
            nn.init.zeros_(layer.bias)
        self.head = nn.Sequential(first, nn.ReLU(), second)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.head(nn.functional.normalize(embeddings))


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


def agreement(environments: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """How well a partition [C] matches known groups [C].

    Returns:
        The percentage of identities on which they agree, under the best one-to-one matching; and the adjusted
        Rand index, which is 0 for chance and 1 for the same partition (Hubert and Arabie, 1985).
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.metrics.cluster import adjusted_rand_score, contingency_matrix

    counts = contingency_matrix(groups, environments)
    matched = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return 100 * float(matched) / len(groups), float(adjusted_rand_score(groups, environments))


def _describe(logits: Tensor, data: Data) -> tuple[list[int], tuple[float, ...]]:
    """The number of identities in each environment of `logits` [C, E], and the `agreement` with any groups.

    Identities without a training image are left out, since their logits were never trained.
    """
    trained = np.unique(labels_of(data.splits["train"]))
    environments = logits.argmax(1).cpu().numpy()[trained]
    sizes = np.bincount(environments, minlength=logits.shape[1]).tolist()
    groups = data.spec.get("groups")
    return sizes, agreement(environments, decode(str(groups))[trained]) if groups else ()


def partition_sizes(state: State, data: Data) -> list[Html]:
    """The report's table of the active partitions, with their agreement with any known groups."""
    partitions = state["extras"]["partitions"][state["extras"]["active"]]
    header = ["partition"] + [f"environment {number + 1}" for number in range(partitions.shape[2])]
    if "groups" in data.spec:
        header += ["% that agree with the groups", "adjusted Rand index"]
    described = (_describe(logits, data) for logits in partitions)
    rows = [[number, *sizes, *agreed] for number, (sizes, agreed) in enumerate(described, 1)]
    return [titled("Identities in each environment", table(header, rows))]
