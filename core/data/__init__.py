"""Random-access sources, and the batches that training and evaluation read from them."""

from core.data.loader import batch_key, evaluation_batches, example_keys, training_batches
from core.data.source import (
    ArraySource,
    Batch,
    Data,
    Draw,
    Source,
    Spec,
    Subset,
    fingerprint,
    hold_out,
    limit,
    name_of,
    with_validation,
)

__all__ = [
    "ArraySource",
    "Batch",
    "Data",
    "Draw",
    "Source",
    "Spec",
    "Subset",
    "batch_key",
    "evaluation_batches",
    "example_keys",
    "fingerprint",
    "hold_out",
    "limit",
    "name_of",
    "training_batches",
    "with_validation",
]
