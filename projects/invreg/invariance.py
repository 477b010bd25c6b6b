"""The partitions in the training state: how they are penalised, and the hook that adds one."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import losses, rng
from core.data import Batch, Data, Spec
from core.reporting import Html, table, titled
from core.state import State, replace
from core.task import EpochEnd
from core.tree import Params
from projects.invreg import groups
from projects.invreg.faces import labels_of
from projects.invreg.head import Scores
from projects.invreg.partitions import learn_partition

_log = logging.getLogger(__name__)
_UNUSED_ENVIRONMENT = -1e9


def is_on(config: ConfigDict) -> bool:
    """Whether the run has partitions, learned or given. Without them it is the baseline."""
    options = config.partition
    return config.penalty.weight > 0 and bool(options.at_epochs or options.initial or options.use_groups)


def _environment_counts(config: ConfigDict) -> Sequence[int]:
    options = config.partition
    return options.environments_each or [options.environments] * len(options.at_epochs)


def no_partitions(config: ConfigDict, identities: int, given: Sequence[np.ndarray] = ()) -> Params:
    """The state's extras: "partitions", logits [P, C, E], and "active" [P], true for those that count so far.

    Args:
        given: Partitions that count from the start, as each identity's environment [C]. They come first.
    """
    counts = [*(int(x.max()) + 1 for x in given), *_environment_counts(config)] or [2]
    partitions = torch.zeros(len(counts), identities, max(counts))
    for logits, environments in zip(partitions, given, strict=False):
        logits.scatter_(1, torch.from_numpy(environments)[:, None], 1.0)
    return {"partitions": partitions, "active": torch.arange(len(counts)) < len(given)}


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


def _agreement(logits: Tensor, spec: Spec) -> tuple[float, ...]:
    """`groups.agreement`, if the data has known groups."""
    if "groups" not in spec:
        return ()
    return groups.agreement(logits.argmax(1).cpu().numpy(), groups.decoded(spec["groups"]))


def partition_sizes(state: State, data: Data) -> list[Html]:
    """A table of the partitions, with their agreement with any known groups."""
    logits, labels = state["extras"]["partitions"][state["extras"]["active"]], labels_of(data.splits["train"])
    header = ["partition", *(f"environment {number + 1}" for number in range(logits.shape[2]))]
    if "groups" in data.spec:
        header += ["% that agree with the groups", "adjusted Rand index"]
    rows = ([number, *_sizes(x, labels), *_agreement(x, data.spec)] for number, x in enumerate(logits, 1))
    return [titled("Identities in each environment", table(header, rows))]


def make_hook(
    config: ConfigDict, embed: Callable[[nn.Module, Batch], Tensor]
) -> Callable[[State, EpochEnd], State]:
    """Learns the next partition before each of `partition.at_epochs`, from what `embed` gives."""

    def after_epoch(state: State, end: EpochEnd) -> State:
        partitions, active = (state["extras"][name].clone() for name in ("partitions", "active"))
        counts, slot = _environment_counts(config), int(active.sum())
        stage = slot - (len(active) - len(counts))
        done = float(end.clock.epoch) if end.clock else end.epoch + 1
        if not (0 <= stage < len(counts) and config.partition.at_epochs[stage] <= done < config.train.epochs):
            return state
        source = end.data.splits["train"]
        _log.info("Learning partition %d of %d from %s images.", stage + 1, len(counts), f"{len(source):,}")
        labels = labels_of(source)
        partitions[slot] = _UNUSED_ENVIRONMENT
        partitions[slot, :, : counts[stage]] = learn_partition(
            config,
            end.runner.store(embed, source, end.scratch / "embeddings"),
            labels,
            partitions.shape[1],
            key=rng.key(state["seed"], "partition", stage),
            scratch=end.scratch,
            device=partitions.device,
            environments=counts[stage],
        )
        active[slot] = True
        sizes = _sizes(partitions[slot], labels)[: counts[stage]]
        _log.info("Its environments have %s identities.", " and ".join(f"{size:,}" for size in sizes))
        if found := _agreement(partitions[slot], end.data.spec):
            _log.info(
                "It agrees with the known groups on %.1f%% of them; the adjusted Rand index is %.2f.", *found
            )
        return replace(state, extras={"partitions": partitions, "active": active})

    return after_epoch
