"""Random-access sources, and the batches that training and evaluation read from them."""

import pkgutil
from typing import TYPE_CHECKING

from core.data.environments import WithEnvironments
from core.data.loader import batch_key, evaluation_batches, example_keys, training_batches
from core.data.sampling import Weighted, class_balanced
from core.data.source import ArraySource, Batch, Content, Data, Draw, Source, Subset, limit, name_of
from core.data.splitting import with_validation
from core.data.tokens import TokenWindows
from core.data.torch_dataset import DatasetSource
from core.spec import Spec

if TYPE_CHECKING:
    from core.datasets.roots import open_root
    from core.datasets.screening import Screen, read_each

__all__ = [
    "ArraySource",
    "Data",
    "DatasetSource",
    "Draw",
    "Screen",
    "Source",
    "TokenWindows",
    "Weighted",
    "WithEnvironments",
    "open_root",
    "with_validation",
]
_OF_DATASETS = {"Screen": "screening", "read_each": "screening", "open_root": "roots"}


def __getattr__(name: str) -> object:
    """What reads files for a project is imported only when it is asked for, so the step needs none of it."""
    if name not in _OF_DATASETS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"core.datasets.{_OF_DATASETS[name]}:{name}")
