"""Scores the weighted sum of several runs' logits: `python -m projects.parallelformer.fuse RUN RUN ...`."""

import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from core import classify
from core.errors import UserError, abridge
from core.launch import run_tool
from core.reporting import format_table
from core.storage import Workdir

_FIELDS = ("id", "label", "logits", "classes")


def _read(run: Path, split: str) -> dict[str, np.ndarray]:
    """A run's scores, sorted by sample id."""
    choices = (run, Workdir(run).outputs / f"{split}.npz", Workdir(run).eval_outputs / f"{split}.npz")
    if (path := next((path for path in choices if path.is_file()), None)) is None:
        raise UserError(f"{run} has no outputs/{split}.npz. A classifier's run writes one when it ends.")
    try:
        with np.load(path) as file:
            scores = {name: file[name] for name in _FIELDS}
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} does not hold the arrays {', '.join(_FIELDS)}.") from error
    order = scores["id"].argsort()
    return {name: x if name == "classes" else x[order] for name, x in scores.items()}


def fuse(runs: Sequence[Path], weights: Sequence[float], split: str = "test") -> dict[str, Any]:
    """The metrics and "confusion.csv" of Σ weight · logits, with samples matched by their ids."""
    first, *others = scores = [_read(run, split) for run in runs]
    for run, other in zip(runs[1:], others, strict=True):
        if unmatched := np.setxor1d(first["id"], other["id"]).tolist():
            raise UserError(f"{runs[0]} and {run} scored different samples: {abridge(unmatched)}.")
        if not all(np.array_equal(first[name], other[name]) for name in ("label", "classes")):
            raise UserError(f"{runs[0]} and {run} have different classes or labels.")
    logits = np.sum([weight * x["logits"] for weight, x in zip(weights, scores, strict=True)], 0)
    return classify.score_logits(
        torch.from_numpy(logits), torch.from_numpy(first["label"]), first["classes"].tolist()
    )


def _print_scores(runs: Sequence[Path], weights: str, split: str) -> None:
    try:
        factors = [float(weight) for weight in weights.split(",")] if weights else [1.0] * len(runs)
    except ValueError as error:
        raise UserError(f"--weights is {weights!r}, but must be numbers with commas between them.") from error
    if len(factors) != len(runs):
        raise UserError(f"--weights has {len(factors)} values for {len(runs)} runs.")
    fused = fuse(runs, factors, split)
    alone = {f"{run} top1": fuse([run], [1.0], split)["top1"] for run in runs}
    print(
        format_table(
            alone
            | {
                f"fused {name}": fused[name]
                for name in ("top1", "top5", "balanced_top1", "macro_f1", "count")
            }
        )
    )


def main(arguments: Sequence[str]) -> int:
    """Prints each run's accuracy and the fused one, and returns the exit code."""
    options = {
        "weights": ("", "One for each run. By default all are 1."),
        "split": ("test", "The split to fuse."),
    }
    return run_tool(_print_scores, arguments, __doc__, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
