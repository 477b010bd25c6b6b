"""InvReg's invariance penalty (Ma et al., 2023), and the partitions in the training state that it uses.

A partition puts each of the C identities into one of E environments. The state's extras have room for all
P partitions of a run from the start:

    "partitions": logits [P, C, E]. An identity belongs to the environment of its largest one.
    "active": [P], true for the partitions that have been given or learned so far.
"""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core import losses, rng
from core.data import Batch, Data
from core.data.sampling import labels_of
from core.reporting import Html, table, titled
from core.state import State, replace
from core.task import EpochEnd
from core.tree import Params
from projects.invreg.data import groups
from projects.invreg.model.head import Scores
from projects.invreg.task.partitions import PartitionOptions, learn_partition

_log = logging.getLogger(__name__)
_EPOCH_OF_BASE_WEIGHT = 5
_UNUSED_ENVIRONMENT = -1e9  # Pads the logits of a partition that has fewer environments than another.


@dataclasses.dataclass(frozen=True)
class Penalty:
    """The penalty on differences between environments, and its weight λ in the loss.

    Attributes:
        type: "grad" is IRM's penalty (Arjovsky et al., 2019): the mean of g_e² over environments, where g_e
            is the mean `Scores.slope` in environment e. "var" is the variance of their mean losses.
        weight: λ in epoch 5.
        growth: λ's factor for each epoch.
        gradient_scale: Multiplies the "grad" penalty.
    """

    type: str = "grad"
    weight: float = 0.05
    growth: float = 1.09
    gradient_scale: float = 0.2

    def weight_in(self, epoch: Tensor) -> Tensor:
        """λ = weight · growth^(epoch − 5), for a whole epoch counted from 0."""
        return self.weight * self.growth ** (epoch - _EPOCH_OF_BASE_WEIGHT)

    def __call__(self, scores: Scores, labels: Tensor, weight: Tensor, extras: Params) -> Tensor:
        """The penalty of the global batch, as a mean over the active partitions; 0 while there are none.

        Args:
            scores: The head's, for this process's B examples.
            labels: [B], their identities.
            weight: [B], 0 for padding.
            extras: The state's "partitions" and "active".
        """
        logits = extras["partitions"]
        active = extras["active"]
        assigned = logits[:, labels].argmax(2, keepdim=True)
        one_hot = assigned == torch.arange(logits.shape[2], device=labels.device)
        membership = one_hot * weight[:, None] * active[:, None, None]  # [P, B, E]
        if self.type == "var":
            penalties = losses.variance_penalty(scores.loss, membership)
        else:
            penalties = self.gradient_scale * losses.slope_penalty(scores.slope, membership)
        return penalties.sum() / active.sum().clamp(min=1)


class Stage(NamedTuple):
    """A partition into so many `environments`, which is learned before an `epoch`, counted from 0."""

    epoch: int
    environments: int


def initial_partitions(identities: int, given: Sequence[np.ndarray], stages: Sequence[Stage]) -> Params:
    """The state's extras at the first step.

    Args:
        identities: C.
        given: Partitions that are active from the start, each as every identity's environment [C].
        stages: Those that will be learned. They follow the given ones.
    """
    sizes = [int(environments.max()) + 1 for environments in given]
    sizes += [stage.environments for stage in stages]
    if not sizes:  # A task that is built without its data does not have the given partitions.
        sizes = [2]
    partitions = torch.zeros(len(sizes), identities, max(sizes))
    for slot, environments in enumerate(given):
        partitions[slot].scatter_(1, torch.from_numpy(environments)[:, None], 1.0)
    return {"partitions": partitions, "active": torch.arange(len(sizes)) < len(given)}


def make_hook(
    stages: Sequence[Stage], options: PartitionOptions, epochs: int, embed: Callable[[Any, Batch], Tensor]
) -> Callable[[State, EpochEnd], State]:
    """The task's `after_epoch`, which learns the next partition once its stage is due.

    Args:
        epochs: The length of the run. Nothing is learned after its last epoch.
        embed: (model, batch) → embeddings [B, D].
    """

    def after_epoch(state: State, end: EpochEnd) -> State:
        active = state["extras"]["active"].clone()
        slot = int(active.sum())
        given = len(active) - len(stages)
        number = slot - given
        if not 0 <= number < len(stages):
            return state
        stage = stages[number]
        epochs_done = float(end.clock.epoch) if end.clock else end.epoch + 1
        if not stage.epoch <= epochs_done < epochs:
            return state

        source = end.data.splits["train"]
        _log.info("Learning partition %d of %d from %s images.", number + 1, len(stages), f"{len(source):,}")
        partitions = state["extras"]["partitions"].clone()
        logits = learn_partition(
            options,
            end.runner.store(embed, source, end.scratch / "embeddings"),
            labels_of(source),
            identities=partitions.shape[1],
            environments=stage.environments,
            key=rng.key(state["seed"], "partition", number),
            scratch=end.scratch,
            device=partitions.device,
        )
        _log_partition(logits, end.data)

        partitions[slot] = _UNUSED_ENVIRONMENT
        partitions[slot, :, : stage.environments] = logits
        active[slot] = True
        return replace(state, extras={"partitions": partitions, "active": active})

    return after_epoch


def _describe(logits: Tensor, data: Data) -> tuple[list[int], groups.Agreement | None]:
    """The number of identities in each environment of `logits` [C, E], and the agreement with known groups.

    Identities without a training image are left out, since their logits were never trained.
    """
    trained = np.unique(labels_of(data.splits["train"]))
    environments = logits.argmax(1).cpu().numpy()[trained]
    sizes = np.bincount(environments, minlength=logits.shape[1]).tolist()
    known = groups.known_groups(data.spec)
    if known is None:
        return sizes, None
    return sizes, groups.agreement(environments, known[trained])


def _log_partition(logits: Tensor, data: Data) -> None:
    sizes, agreement = _describe(logits, data)
    _log.info("Its environments have %s identities.", " and ".join(f"{size:,}" for size in sizes))
    if agreement is not None:
        _log.info(
            "It agrees with the known groups on %.1f%% of them; the adjusted Rand index is %.2f.",
            agreement.percent,
            agreement.adjusted_rand_index,
        )


def partition_sizes(state: State, data: Data) -> list[Html]:
    """The report's table of the active partitions, with their agreement with any known groups."""
    partitions = state["extras"]["partitions"][state["extras"]["active"]]
    header = ["partition"] + [f"environment {number + 1}" for number in range(partitions.shape[2])]
    if groups.known_groups(data.spec) is not None:
        header += ["% that agree with the groups", "adjusted Rand index"]
    rows = []
    for number, logits in enumerate(partitions, 1):
        sizes, agreement = _describe(logits, data)
        row: list[float] = [number, *sizes]
        if agreement is not None:
            row.extend(agreement)
        rows.append(row)
    return [titled("Identities in each environment", table(header, rows))]
