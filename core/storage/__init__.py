"""What a run keeps on disk, and how other people's files are opened."""

from core.storage.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from core.storage.pickles import as_state_dict, load_pickle, load_torch
from core.storage.weights import Weights, fit_weights, read_weights, save_weights
from core.storage.workdir import Workdir

__all__ = [
    "Checkpoint",
    "Checkpoints",
    "Weights",
    "Workdir",
    "as_state_dict",
    "fit_weights",
    "load_pickle",
    "load_torch",
    "read_checkpoint",
    "read_weights",
    "save_weights",
]
