"""What a run keeps on disk, and how other people's files are opened."""

from core.files import read_json, replacing
from core.storage.checkpoints import Checkpoint, read_checkpoint
from core.storage.pickles import load_pickle, load_torch
from core.storage.records import Header, Summary
from core.storage.state_dicts import as_state_dict
from core.storage.weights import Weights, read_weights, save_weights
from core.storage.workdir import Workdir

__all__ = ["Summary"]
