"""Turns a config into the options of the penalty and of partition learning."""

import dataclasses

from ml_collections import ConfigDict

from projects.invreg.losses.invariance import Penalty, Stage
from projects.invreg.losses.partition_objective import PartitionObjective
from projects.invreg.task.partitions import PartitionOptions, StageSchedule


def penalty(config: ConfigDict) -> Penalty | None:
    """The invariance penalty. None is the baseline: its weight is 0, or the run has no partitions."""
    partition = config.partition
    has_partitions = partition.at_epochs or partition.initial or partition.use_groups
    if config.penalty.weight == 0 or not has_partitions:
        return None
    options = config.penalty
    return Penalty(options.type, options.weight, options.growth, options.gradient_scale)


def stages(config: ConfigDict) -> list[Stage]:
    """When each partition is learned, and how many environments it has."""
    options = config.partition
    sizes = options.environments_each
    if not sizes:
        sizes = [options.environments] * len(options.at_epochs)
    return [Stage(epoch, size) for epoch, size in zip(options.at_epochs, sizes, strict=True)]


def partition_options(config: ConfigDict) -> PartitionOptions:
    """How each partition is learned."""

    def schedule(section: ConfigDict) -> StageSchedule:
        return StageSchedule(section.epochs, section.lr, section.milestones, section.lr_factor)

    objective = {field.name: config.partition[field.name] for field in dataclasses.fields(PartitionObjective)}
    return PartitionOptions(
        projection=schedule(config.projection),
        partition=schedule(config.partition),
        projection_size=config.projection.size,
        objective=PartitionObjective(**objective),
        batch_size=config.partition.batch_size,
    )
