"""--mode=inspect: what was read of the data, and pictures of it as the model will see it."""

import numpy as np
import torch

from core import rng
from core.data import Data, name_of
from core.datasets.overview import counts_by_split, overview, training_read
from core.datasets.writing import write_manifest
from core.errors import abridge
from core.launch.job import Job
from core.launch.loading import training_data
from core.launch.modes.showing import examples_figure, write_page
from core.reporting import Html, gallery, logs, table, titled
from core.task import Context, Task

_PICTURED = 16
_MAX_NAMES = 200
_MAX_CLASSES = 1000


def inspect(job: Job) -> None:
    """Prints an overview, and writes inspect.html and manifest.csv. It builds no model."""
    with logs.warnings() as texts:
        data, _ = training_data(job)
        facts = overview(data)
    warnings = [[text] for text in texts]
    passed = [[what, len(names), abridge(names, _MAX_NAMES)] for what, names in data.passed_over.items()]
    # Data that is too small for one batch can still be looked at.
    examples = max(data.spec.get("examples", 0), job.config.train.batch_size)
    task = job.build(data.spec | {"examples": examples})
    sections = {
        "What was read": [table([], facts.items())],
        "Warnings": [table([], warnings)] if warnings else [],
        "Examples": _galleries(task, data),
        "Classes": _class_table(data),
        "Passed over": [table(["what", "count", "which"], passed)] if passed else [],
    }
    path = job.make_workdir().path / "inspect.html"
    write_page(path, f"{job.project.name}: {job.config.data.root or 'its own data'}", sections)
    print("\n".join(f"{heading}: {text}." for heading, text in facts.items()))
    print(f"Saved {path}")
    manifest = path.with_name("manifest.csv")
    if write_manifest(manifest, data, job.config.data):
        print(f"Saved {manifest}")


def _class_table(data: Data) -> list[Html]:
    counts = counts_by_split(data)
    if not counts:
        return []
    sizes = np.stack(list(counts.values()), 1)
    names = data.spec.get("classes") or range(len(sizes))
    rows = ([name, *row] for name, row in zip(names[:_MAX_CLASSES], sizes.tolist(), strict=False))
    title = "Examples of each" if len(sizes) <= _MAX_CLASSES else f"Examples of the first {_MAX_CLASSES:,}"
    return [titled(title, table(["class", *counts], rows))]


def _galleries(task: Task, data: Data) -> list[Html]:
    if task.show is None or "train" not in data.splits:
        return []
    source = data.splits["train"]
    indices = np.unique(np.linspace(0, len(source) - 1, _PICTURED).astype(np.int64))
    rows = [{"index": x, "name": "/".join(name_of(source, x).split("/")[-2:])} for x in indices]
    title = "Training examples, before augmentation"
    figures = examples_figure(task, source, title, rows, "{caption}\n{name}")
    if task.show_augmented:
        batch = training_read(source, indices)
        key = rng.key(0, "inspect")
        extras = task.extras(key) if task.extras else {}
        clock = task.recipe.clock(0, 0)
        context = Context(key, rng.fold(key, batch["index"]), clock, extras, {"params": {}, "buffers": {}})
        with torch.no_grad():
            augmented = task.augment(batch, context) if task.augment else batch
        figures.append(gallery("The same, as a training step sees them", task.show_augmented(augmented)))
    return figures
