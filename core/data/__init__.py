"""Random-access sources, and the batches that training and evaluation read from them."""

from core.data.datasets import DatasetSource
from core.data.loader import batch_key, evaluation_batches, example_keys, training_batches
from core.data.roots import open_root
from core.data.sampling import Weighted, class_balanced
from core.data.screening import Screen, read_each
from core.data.source import (
    ArraySource,
    Batch,
    Content,
    Data,
    Draw,
    Source,
    Subset,
    limit,
    name_of,
)
from core.data.splitting import hold_out, with_validation
from core.spec import Spec

__all__ = [
    "ArraySource",
    "Batch",
    "Content",
    "Data",
    "DatasetSource",
    "Draw",
    "Screen",
    "Source",
    "Spec",
    "Subset",
    "Weighted",
    "batch_key",
    "class_balanced",
    "evaluation_batches",
    "example_keys",
    "hold_out",
    "limit",
    "name_of",
    "open_root",
    "read_each",
    "training_batches",
    "with_validation",
]
