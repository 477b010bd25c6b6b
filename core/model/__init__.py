"""The boundary between the core and a user's `nn.Module`, whose tensors live in the state."""

from core.model.blueprint import Variables
from core.model.skeleton import Skeleton
from core.model.variables import call, initialize, materialize

__all__ = ["Skeleton", "Variables", "call", "initialize", "materialize"]
