"""The partitions in the training state: how they are penalised, and the hook that adds one."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, rng
from core.data import Batch, Data
from core.reporting import Html, table, titled
from core.state import State, replace
from core.task import EpochEnd
from core.tree import Params
from projects.invreg.faces import labels_of
from projects.invreg.head import Scores
from projects.invreg.partitions import learn_partition

_log = logging.getLogger(__name__)


def is_on(config: ConfigDict) -> bool:
    """Whether the run learns partitions. Without them it is the baseline."""
    return config.penalty.weight > 0 and len(config.partition.at_epochs) > 0


def no_partitions(config: ConfigDict, identities: int) -> Params:
    """The state's extras: "partitions", logits [P, C, E], and "active" [P], true for those learned so far."""
    count = len(config.partition.at_epochs)
    return {
        "partitions": torch.zeros(count, identities, config.partition.environments),
        "active": torch.zeros(count, dtype=torch.bool),
    }


def penalty_weight(config: ConfigDict, epoch: Tensor) -> Tensor:
    """λ = weight · growth^(epoch − 5), for the 0-based whole epoch."""
    return config.penalty.weight * config.penalty.growth ** (epoch - 5)


def penalty(config: ConfigDict, scores: Scores, labels: Tensor, weight: Tensor, extras: Params) -> Tensor:
    """The mean penalty of the active partitions over the global batch; 0 before the first."""
    logits, active = extras["partitions"], extras["active"]
    chosen = logits[:, labels].argmax(2, keepdim=True) == torch.arange(logits.shape[2], device=labels.device)
    environments = chosen * weight[:, None] * active[:, None, None]
    if config.penalty.type == "var":
        penalties = losses.variance_penalty(scores.loss, environments)
    else:
        penalties = config.penalty.gradient_scale * losses.slope_penalty(scores.slope, environments)
    return penalties.sum() / active.sum().clamp(min=1)


def _sizes(logits: Tensor, labels: np.ndarray) -> list[int]:
    """How many of the identities that have images each environment has."""
    return np.bincount(logits.argmax(1).cpu().numpy()[np.unique(labels)], minlength=logits.shape[1]).tolist()


def partition_sizes(state: State, data: Data) -> list[Html]:
    """A table of the partitions that have been learned."""
    logits, labels = state["extras"]["partitions"][state["extras"]["active"]], labels_of(data.splits["train"])
    header = ["partition", *(f"environment {number + 1}" for number in range(logits.shape[2]))]
    return [
        titled(
            "Identities in each environment",
            table(header, ([n, *_sizes(x, labels)] for n, x in enumerate(logits, 1))),
        )
    ]


def make_hook(
    config: ConfigDict, embed: Callable[[nn.Module, Batch], Tensor]
) -> Callable[[State, EpochEnd], State]:
    """Learns the next partition before each of `partition.at_epochs`, from what `embed` gives."""

    def after_epoch(state: State, end: EpochEnd) -> State:
        partitions, active = (state["extras"][name].clone() for name in ("partitions", "active"))
        slot = int(active.sum())
        done = float(end.clock.epoch) if end.clock else end.epoch + 1
        if slot == len(active) or not config.partition.at_epochs[slot] <= done < config.train.epochs:
            return state
        source = end.data.splits["train"]
        _log.info("Learning partition %d of %d from %s images.", slot + 1, len(active), f"{len(source):,}")
        labels = labels_of(source)
        partitions[slot] = learn_partition(
            config,
            end.runner.store(embed, source, end.scratch / "embeddings"),
            labels,
            partitions.shape[1],
            key=rng.key(state["seed"], "partition", slot),
            scratch=end.scratch,
            device=partitions.device,
        )
        active[slot] = True
        sizes = _sizes(partitions[slot], labels)
        _log.info("Its environments have %s identities.", " and ".join(f"{size:,}" for size in sizes))
        return replace(state, extras={"partitions": partitions, "active": active})

    return after_epoch
