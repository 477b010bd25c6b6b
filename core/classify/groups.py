"""A classifier's environments: attaching them to its splits, holding one out, and scoring each group."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict
from torch import Tensor

from core.data import Screen, Source, Subset, history, name_of
from core.data.environments import UNKNOWN, WithEnvironments, environments_of
from core.data.file_list import FileList
from core.data.identity import of_names, of_source
from core.data.sampling import base_rows, labels_of
from core.datasets.cells import plain
from core.datasets.leaks import as_recorded
from core.errors import UserError, abridge, suggest
from core.reporting import Html, table, titled

_log = logging.getLogger(__name__)
_FEWEST_TO_JUDGE = 30  # With fewer examples, an accuracy is uncertain by 10 points or more.
_FEWEST_TO_CHOOSE = 10
_STRAY_SHARE = 0.01
_MAX_GROUPS_LOGGED = 100
_MAX_CLASSES_SHOWN = 100


def with_environments(
    options: ConfigDict, splits: Mapping[str, Source], screen: Screen
) -> tuple[dict[str, Source], list[str]]:
    """The splits with the environments that the screen was told of, and those environments' names."""
    if not screen.environments:
        has_column = options.environment_column not in ("", "none")
        if has_column or options.environment_level or options.test_environment:
            raise UserError(
                "No example has an environment. Those come from files: set data.environment_column for a "
                "table's column, or data.environment_level for a level of folders."
            )
        return dict(splits), []
    # Names that differ only in case or spacing are one.
    spellings = {plain(name): name for name in sorted(set(screen.environments.values()), reverse=True)}
    names = [name for _, name in sorted(spellings.items())]
    numbered = {plain(name): number for number, name in enumerate(names)}
    number_of = {name: numbered[plain(name)] for name in set(screen.environments.values())}
    attached: dict[str, Source] = {}
    for split, source in splits.items():
        base, rows = base_rows(source)
        files: FileList = base.inputs().take(rows)
        numbers = [number_of.get(screen.environments.get(path, ""), UNKNOWN) for path in files.paths()]
        attached[split] = WithEnvironments(source, np.array(numbers))
    held_out = options.test_environment
    check_known(attached, apart_from="" if held_out else "train")
    if not held_out:
        return attached, names
    if plain(held_out) not in numbered:
        hint = suggest(held_out, names)
        raise UserError(f"data.test_environment must be one of {abridge(names, 10)}.{hint}")
    if _was_trained_on(attached, held_out, numbered[plain(held_out)], options.cache_dir):
        raise UserError(
            f"The weights were trained on {held_out}, so data.test_environment cannot hold it out. "
            "To score its other examples all the same, set data.overlap=groups."
        )
    return _held_out(attached, numbered[plain(held_out)], screen), names


def _was_trained_on(splits: Mapping[str, Source], name: str, number: int, cache_dir: str) -> bool:
    """Whether the weights record the environment's name, or more than a stray few of its examples."""
    past = history.current()
    if not past.excludes_examples:
        return False
    if past.was_trained_on_groups(of_names([as_recorded(name)])).any():
        return True
    examples = np.concatenate([of_source(source, cache_dir) for source in splits.values()])
    is_held = np.concatenate([environments_of(source) == number for source in splits.values()])
    own = np.setdiff1d(examples[is_held], examples[~is_held])  # A copy elsewhere may be trained on.
    return bool(past.was_trained_on_groups(own).sum() > _STRAY_SHARE * len(own))


def check_known(splits: Mapping[str, Source], apart_from: str) -> None:
    """Refuses an example without an environment, in all splits but one."""
    for split, source in splits.items():
        numbers = environments_of(source)
        if split != apart_from and numbers is not None and (numbers == UNKNOWN).any():
            raise UserError(
                f"{name_of(source, int(numbers.argmin()))} is in {split}, and has no environment. Only "
                "examples that stay in the training split may lack one."
            )


def warn_of_small_groups(
    train: Source, val: Source, classes: Sequence[str], environments: Sequence[str]
) -> None:
    """For validation data whose worst group chooses the best weights. It may lack a training group."""
    trained, scored = (labels_of(x) * len(environments) + environments_of(x) for x in (train, val))
    present = np.union1d(trained[environments_of(train) != UNKNOWN], scored)
    counts = np.bincount(present.searchsorted(scored), minlength=len(present))
    if counts.min() < _FEWEST_TO_CHOOSE:
        label, environment = divmod(int(present[counts.argmin()]), len(environments))
        _log.warning(
            "The worst validation group chooses the best weights, but (%s, %s) has only %d examples there. "
            "Validate on more, or set eval.best=balanced_top1.",
            *(classes[label], environments[environment], counts.min()),
        )


def _held_out(splits: Mapping[str, Source], number: int, screen: Screen) -> dict[str, Source]:
    """Tests on the environment's part of "test" or, without one, of "train". The others lose theirs."""
    tested = "test" if "test" in splits else "train"
    parts: dict[str, Source] = {}
    for split, source in splits.items():
        is_held = environments_of(source) == number
        if split != "test":
            parts[split] = Subset(source, np.flatnonzero(~is_held))
        if split == tested:
            parts["test"] = Subset(source, np.flatnonzero(is_held))
        if split != tested or split == "test":
            unused = np.flatnonzero(is_held != (split == "test")).tolist()
            names = (name_of(source, row) for row in unused)
            screen.pass_over("examples that data.test_environment leaves unused", names)
    empty = [split for split, part in parts.items() if not len(part)]
    if empty:
        raise UserError(f"data.test_environment leaves no example in the {empty[0]} split.")
    return screen.separate(parts)


def _tally(scored: Mapping[str, Tensor], classes: int, environments: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's count and accuracy, [classes, environments]. An empty group's accuracy is NaN."""
    groups = (scored["label"] * environments + scored["environment"]).numpy()
    counts = np.bincount(groups, minlength=classes * environments).reshape(classes, -1)
    hits = np.bincount(groups, scored["top1"].double().numpy(), classes * environments).reshape(classes, -1)
    return counts, hits / np.where(counts, counts, np.nan)


def group_metrics(
    scored: Mapping[str, Tensor], classes: Sequence[str], environments: Sequence[str]
) -> dict[str, float]:
    """The "worst_group_top1" and, for up to 100 groups, "<class>, <environment>/top1" and its "count".

    Args:
        scored: Each example's "label", "environment" and "top1", which is 0 or 100.
    """
    counts, accuracies = _tally(scored, len(classes), len(environments))
    found = {"worst_group_top1": float(np.nanmin(accuracies))}
    for row, column in np.argwhere(counts) if np.count_nonzero(counts) <= _MAX_GROUPS_LOGGED else ():
        name = f"{classes[row]}, {environments[column]}".replace("/", "∕")
        found |= {f"{name}/top1": float(accuracies[row, column]), f"{name}/count": int(counts[row, column])}
    return found


def group_table(
    split: str, scored: Mapping[str, Tensor], classes: Sequence[str], environments: Sequence[str]
) -> list[Html]:
    """Each group's accuracy and count, by class and environment. Of many classes, the weakest are shown."""
    counts, accuracies = _tally(scored, len(classes), len(environments))
    weakest = np.argsort(np.nan_to_num(accuracies, nan=np.inf).min(1), kind="stable")[:_MAX_CLASSES_SHOWN]
    columns = np.flatnonzero(counts.sum(0))

    def cell(accuracy: float, count: int) -> str:
        return f"{accuracy:.1f} of {count:,}{' *' if count < _FEWEST_TO_JUDGE else ''}" if count else ""

    header = ["", *(environments[column] for column in columns.tolist())]
    rows = [[classes[x], *map(cell, accuracies[x, columns], counts[x, columns])] for x in sorted(weakest)]
    has_small_group = (counts[counts > 0] < _FEWEST_TO_JUDGE).any()
    note = f"* Under {_FEWEST_TO_JUDGE} examples: too few to judge." if has_small_group else ""
    return [titled(f"Accuracy by group on {split}", table(header, rows), note)]
