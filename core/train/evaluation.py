"""Runs a task's evaluator over splits."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from core import distributed
from core.data import Data
from core.inference import Runner
from core.reporting.markup import Html
from core.storage.atomic import replacing
from core.task import Task


def evaluate(
    task: Task,
    runner: Runner,
    data: Data,
    splits: Sequence[str],
    outputs: Path | None = None,
    figures: list[Html] | None = None,
) -> dict[str, float]:
    """The task's metrics on some splits, with keys like "test/top1".

    Args:
        outputs: A folder for the evaluator's arrays, as `<split>.npz`, and its files, as `<split>_<name>`.
        figures: Takes the evaluator's figures of the last split that has each kind.
    """
    metrics: dict[str, Any] = {}
    drawings: dict[str, Callable[[], list[Html]]] = {}
    for split in splits:
        results = task.evaluate(runner, data, split) if task.evaluate else {}
        metrics |= {
            f"{split}/{name}": x.item() if isinstance(x, Tensor | np.generic) else x
            for name, x in results.items()
            if not (callable(x) or isinstance(x, np.ndarray | str | bytes))
        }
        drawings |= {name: x for name, x in results.items() if callable(x)}
        if outputs and distributed.is_main():
            _save(results, outputs, split)
    if figures is not None and distributed.is_main():
        figures += [figure for draw in drawings.values() for figure in draw()]
    return metrics


def _save(results: Mapping[str, Any], folder: Path, split: str) -> None:
    arrays: dict[str, Any] = {name: x for name, x in results.items() if isinstance(x, np.ndarray)}
    if arrays:
        with replacing(folder / f"{split}.npz") as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    for name, content in results.items():
        if isinstance(content, str | bytes):
            with replacing(folder / f"{split}_{name}") as draft:
                draft.write_bytes(
                    content.encode(errors="backslashreplace") if isinstance(content, str) else content
                )
