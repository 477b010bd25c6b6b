"""Scores the weighted sum of several runs' logits: `python -m projects.parallelformer.fuse RUN RUN ...`."""

import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from core import classify
from core.errors import UserError, abridge
from core.launch import run_tool
from core.reporting import format_table
from core.storage import Workdir

_PRINTED_METRICS = ("top1", "top5", "balanced_top1", "macro_f1", "count")


class _Scores(NamedTuple):
    """The arrays of a run's `<split>.npz`: `id` [N], `label` [N], `logits` [N, C] and `classes` [C]."""

    id: np.ndarray
    label: np.ndarray
    logits: np.ndarray
    classes: np.ndarray


def _scores_file(run: Path, split: str) -> Path:
    workdir = Workdir(run)
    for path in (run, workdir.outputs / f"{split}.npz", workdir.eval_outputs / f"{split}.npz"):
        if path.is_file():
            return path
    raise UserError(f"{run} has no outputs/{split}.npz. A classifier's run writes one when it ends.")


def _read_scores(run: Path, split: str) -> _Scores:
    """A run's scores, sorted by sample id."""
    path = _scores_file(run, split)
    try:
        with np.load(path) as arrays:
            scores = _Scores._make(arrays[name] for name in _Scores._fields)
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} does not hold the arrays {', '.join(_Scores._fields)}.") from error
    order = scores.id.argsort()
    return _Scores(scores.id[order], scores.label[order], scores.logits[order], scores.classes)


def fuse(runs: Sequence[Path], weights: Sequence[float], split: str = "test") -> Mapping[str, Any]:
    """The metrics and "confusion.csv" of Σ weight · logits, with samples matched by their ids.

    Args:
        runs: Workdirs of classifiers, or their `<split>.npz` files.
        weights: One for each run.
    """
    scores = [_read_scores(run, split) for run in runs]
    first = scores[0]
    for run, other in zip(runs[1:], scores[1:], strict=True):
        unmatched = np.setxor1d(first.id, other.id).tolist()
        if unmatched:
            raise UserError(f"{runs[0]} and {run} scored different samples: {abridge(unmatched)}.")
        if not (np.array_equal(first.label, other.label) and np.array_equal(first.classes, other.classes)):
            raise UserError(f"{runs[0]} and {run} have different classes or labels.")
    logits = np.sum([weight * run.logits for weight, run in zip(weights, scores, strict=True)], 0)
    return classify.score_logits(
        torch.from_numpy(logits), torch.from_numpy(first.label), first.classes.tolist()
    )


def _parse_weights(text: str, run_count: int) -> list[float]:
    if not text:
        return [1.0] * run_count
    try:
        weights = [float(weight) for weight in text.split(",")]
    except ValueError as error:
        raise UserError(f"--weights is {text!r}, but must be numbers with commas between them.") from error
    if len(weights) != run_count:
        raise UserError(f"--weights has {len(weights)} values for {run_count} runs.")
    return weights


def _print_scores(runs: Sequence[Path], weights: str, split: str) -> None:
    fused = fuse(runs, _parse_weights(weights, len(runs)), split)
    rows = {f"{run} top1": fuse([run], [1.0], split)["top1"] for run in runs}
    for name in _PRINTED_METRICS:
        rows[f"fused {name}"] = fused[name]
    print(format_table(rows))


def main(arguments: Sequence[str]) -> int:
    """Prints each run's accuracy and the fused one, and returns the exit code."""
    options = {
        "weights": ("", "One for each run. By default all are 1."),
        "split": ("test", "The split to fuse."),
    }
    return run_tool(_print_scores, arguments, __doc__, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
