"""Says what was read: the layout, the splits, the classes, and an example's shapes."""

import numpy as np
import torch

from core import rng
from core.data.sampling import base_rows
from core.data.source import Batch, Data, Draw, Source
from core.data.stratifying import class_counts
from core.errors import abridge

_LISTED_CLASSES = 10


def training_read(source: Source, indices: np.ndarray) -> Batch:
    """Some examples as a training step gets them, from fixed keys."""
    key, index = rng.key(0, "overview"), torch.from_numpy(indices)
    batch = source.read(indices, Draw(key, rng.fold(key, index), key))
    return batch | {"index": index, "weight": torch.ones(len(indices))}


def counts_by_split(data: Data) -> dict[str, np.ndarray]:
    """Each split's examples in each of the spec's classes, where its source has `class_labels()`."""
    classes, counts = len(data.spec.get("classes", ())) or data.spec.get("identities", 0), {}
    for name, source in data.splits.items():
        base, rows = base_rows(source)
        if classes and hasattr(base, "class_labels"):
            labels = base.class_labels()[rows]
            counts[name] = class_counts(labels if labels.ndim == 2 else labels[labels >= 0], classes)
    return counts


def overview(data: Data) -> dict[str, str]:
    """Sentences by their headings."""
    facts = {"Layout": "synthetic data" if data.generated else data.layout}
    facts["Examples"] = ", ".join(f"{len(source):,} {name}" for name, source in data.splits.items())
    classes, counts = data.spec.get("classes"), counts_by_split(data).get("train")
    if classes:
        sized = [
            f"{name} ({counts[label]:,})" if counts is not None else str(name)
            for label, name in enumerate(classes)
        ]
        facts["Classes"] = f"{abridge(sized, _LISTED_CLASSES)}; {len(classes):,} in all"
    elif counts is not None:
        facts["Identities"] = (
            f"{len(counts):,}, with {counts.min():,} to {counts.max():,} training images each"
        )
    if "train" in data.splits:
        batch = training_read(data.splits["train"], np.zeros(1, np.int64))
        shapes = (
            f"{name} {str(x.dtype).removeprefix('torch.')} {list(x.shape[1:])}"
            for name, x in batch.items()
            if isinstance(x, torch.Tensor) and name not in ("index", "weight")
        )
        facts["An example"] = ", ".join(shapes)
    left_out = [f"{len(names):,} {what}" for what, names in data.passed_over.items()]
    facts["Passed over"] = "; ".join(left_out + [f"{len(data.skipped):,} corrupt files"] * bool(data.skipped))
    return {heading: text for heading, text in facts.items() if text}
