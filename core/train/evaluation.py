"""Runs a task's evaluator over splits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from core import distributed
from core.data import Data
from core.inference import Runner
from core.storage.atomic import replacing
from core.task import Task


def evaluate(
    task: Task, runner: Runner, data: Data, splits: Sequence[str], outputs: Path | None = None
) -> dict[str, float]:
    """The task's metrics on some splits, with keys like "test/top1".

    Args:
        outputs: A folder for the evaluator's arrays, as `<split>.npz`, and its files, as `<split>_<name>`.
    """
    metrics: dict[str, float] = {}
    for split in splits:
        results = task.evaluate(runner, data, split) if task.evaluate else {}
        metrics |= {
            f"{split}/{name}": x for name, x in results.items() if not isinstance(x, np.ndarray | str | bytes)
        }
        if outputs and distributed.is_main():
            _save(results, outputs, split)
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
