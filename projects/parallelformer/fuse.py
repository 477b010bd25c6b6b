"""Scores the weighted sum of several runs' logits: `python -m projects.parallelformer.fuse RUN RUN ...`."""

import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from core import classify
from core.errors import UserError, abridge
from core.launch import run_tool
from core.reporting import format_table
from core.storage import Workdir

_PRINTED_METRICS = ("top1", "top5", "balanced_top1", "macro_f1", "count")
_ARRAYS = ("id", "label", "logits", "classes")


def _read_scores(run: Path, split: str) -> tuple[np.ndarray, ...]:
    """The ids [N], labels [N], logits [N, C] and classes [C] of a run's `<split>.npz`, sorted by id."""
    workdir = Workdir(run)
    candidates = (run, workdir.outputs / f"{split}.npz", workdir.eval_outputs / f"{split}.npz")
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise UserError(f"{run} has no outputs/{split}.npz. A classifier's run writes one when it ends.")
    try:
        with np.load(path) as arrays:
            ids, labels, logits, classes = (arrays[name] for name in _ARRAYS)
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} does not hold the arrays {', '.join(_ARRAYS)}.") from error
    order = ids.argsort()
    return ids[order], labels[order], logits[order], classes


def fuse(runs: Sequence[Path], weights: Sequence[float], split: str = "test") -> Mapping[str, Any]:
    """The metrics and "confusion.csv" of Σ weight · logits, with samples matched by their ids.

    Args:
        runs: Workdirs of classifiers, or their `<split>.npz` files.
        weights: One for each run.
    """
    ids, labels, logits, classes = zip(*(_read_scores(run, split) for run in runs), strict=True)
    for index, run in enumerate(runs):
        if unmatched := np.setxor1d(ids[0], ids[index]).tolist():
            raise UserError(f"{runs[0]} and {run} scored different samples: {abridge(unmatched)}.")
        if not (np.array_equal(labels[0], labels[index]) and np.array_equal(classes[0], classes[index])):
            raise UserError(f"{runs[0]} and {run} have different classes or labels.")
    fused = np.sum([weight * scores for weight, scores in zip(weights, logits, strict=True)], 0)
    return classify.score_logits(torch.from_numpy(fused), torch.from_numpy(labels[0]), classes[0].tolist())


def _print_scores(runs: Sequence[Path], weights: str, split: str) -> None:
    try:
        factors = [float(weight) for weight in weights.split(",")] if weights else [1.0] * len(runs)
    except ValueError as error:
        raise UserError(f"--weights is {weights!r}, but must be numbers with commas between them.") from error
    if len(factors) != len(runs):
        raise UserError(f"--weights has {len(factors)} values for {len(runs)} runs.")
    fused = fuse(runs, factors, split)
    rows = {f"{run} top1": fuse([run], [1.0], split)["top1"] for run in runs}
    print(format_table(rows | {f"fused {name}": fused[name] for name in _PRINTED_METRICS}))


def main(arguments: Sequence[str]) -> int:
    """Prints each run's accuracy and the fused one, and returns the exit code."""
    options = {
        "weights": ("", "One for each run. By default all are 1."),
        "split": ("test", "The split to fuse."),
    }
    return run_tool(_print_scores, arguments, __doc__, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
