"""Says what was read: the layout, the splits, the classes, and an example's shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from core import rng
from core.data.sampling import base_rows
from core.data.source import Batch, Data, Draw, Source
from core.data.splitting import class_counts
from core.errors import abridge

_LISTED_CLASSES = 10


def training_read(source: Source, indices: np.ndarray) -> Batch:
    """The examples at `indices` [B] as a training step gets them, from fixed RNG keys."""
    key = rng.key(0, "overview")
    index = torch.from_numpy(indices)
    batch = source.read(indices, Draw(key, rng.fold(key, index), key))
    return batch | {"index": index, "weight": torch.ones(len(indices))}


def counts_by_split(data: Data) -> dict[str, np.ndarray]:
    """The number of examples in each class [C], for each split whose source has `class_labels()`.

    The classes are the spec's "classes" or, for classes without names, as many as its "identities".
    """
    spec: Mapping[str, Any] = data.spec
    class_count = len(spec["classes"]) if spec.get("classes") else spec.get("identities", 0)
    counts = {}
    for name, source in data.splits.items():
        base, rows = base_rows(source)
        if class_count and hasattr(base, "class_labels"):
            labels = base.class_labels()[rows]
            if labels.ndim == 1:
                labels = labels[labels >= 0]  # −1 marks an unlabelled example.
            counts[name] = class_counts(labels, class_count)
    return counts


def overview(data: Data) -> dict[str, str]:
    """Short descriptions of the data, by their headings. Those with nothing to say are left out."""
    facts = {
        "Layout": "synthetic data" if data.generated else data.layout,
        "Examples": ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items()),
    }
    classes = data.spec.get("classes")
    counts = counts_by_split(data).get("train")
    if classes:
        names = [f"{x}" if counts is None else f"{x} ({counts[label]:,})" for label, x in enumerate(classes)]
        facts["Classes"] = f"{abridge(names, _LISTED_CLASSES)}; {len(classes):,} in all"
    elif counts is not None:
        sizes = f"{counts.min():,} to {counts.max():,}"
        facts["Identities"] = f"{len(counts):,}, with {sizes} training images each"
    if "train" in data.splits:
        facts["An example"] = _described_example(data.splits["train"])
    left_out = [f"{len(names):,} {what}" for what, names in data.passed_over.items()]
    if data.skipped:
        left_out.append(f"{len(data.skipped):,} corrupt files")
    facts["Passed over"] = "; ".join(left_out)
    return {heading: text for heading, text in facts.items() if text}


def _described_example(source: Source) -> str:
    """The name, type and shape of each tensor of one example."""
    batch = training_read(source, np.zeros(1, np.int64))
    parts = []
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and name not in ("index", "weight"):
            dtype = str(value.dtype).removeprefix("torch.")
            parts.append(f"{name} {dtype} {list(value.shape[1:])}")
    return ", ".join(parts)
