"""Random-access sources, and the batches that training and evaluation read from them."""

from core.data.loader import batch_key, evaluation_batches, example_keys, training_batches
from core.data.sampling import Weighted, class_balanced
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
from core.data.torch_dataset import DatasetSource
from core.datasets.roots import open_root
from core.datasets.screening import Screen, read_each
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
