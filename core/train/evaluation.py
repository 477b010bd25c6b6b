"""Runs a task's evaluator over splits."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from core import distributed, rng
from core.data import Data
from core.errors import InvalidArgument
from core.files import replacing
from core.inference import Runner
from core.isolation import isolated
from core.task import Evaluation, Task

if TYPE_CHECKING:
    from core.reporting import Html


def evaluate(
    task: Task,
    runner: Runner,
    data: Data,
    splits: Sequence[str],
    outputs: Path | None = None,
    figures: "list[Html] | None" = None,
) -> dict[str, float]:
    """The task's metrics on some splits, with keys like "test/top1". All processes get rank 0's.

    The global generators are seeded from the split's name, so equal weights get equal scores.

    Args:
        outputs: A folder for the evaluator's arrays, as `<split>.npz`, and its files, as `<split>_<name>`.
        figures: A list that the evaluator's figures are appended to, on rank 0. Of figures with one name,
            the last split's is drawn.
    """
    metrics: dict[str, Any] = {}
    drawings: dict[str, Callable[[], list[Html]]] = {}
    device = runner.device if runner else None
    for split in splits:
        with isolated(rng.key(0, "evaluate", split), device, task.blueprint.default_dtype):
            returned = task.evaluate(runner, data, split) if task.evaluate else {}
        results = Evaluation.of(returned)
        for name, value in results.metrics.items():
            metrics[f"{split}/{name}"] = _as_number(name, value)
        drawings |= results.figures
        if outputs and distributed.is_main():
            _save(results, outputs, split)
    if figures is not None and distributed.is_main():
        for draw in drawings.values():
            figures.extend(draw())
    return distributed.from_main(lambda: metrics)


def _as_number(name: str, value: Any) -> float | None:
    if isinstance(value, Tensor | np.generic | np.ndarray) and math.prod(value.shape) == 1:
        return value.item()
    if value is None or isinstance(value, int | float):
        return value
    raise InvalidArgument(
        f"The metric {name!r} is a {type(value).__name__}, and not one number. An Evaluation's `arrays` and "
        "`files` take other results."
    )


def _save(results: Evaluation, folder: Path, split: str) -> None:
    if results.arrays:
        arrays: dict[str, Any] = dict(results.arrays)
        with replacing(folder / f"{split}.npz") as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    for name, content in results.files.items():
        encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        with replacing(folder / f"{split}_{name}") as draft:
            draft.write_bytes(encoded)
