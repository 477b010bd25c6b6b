"""The boundary between the core and a user's `nn.Module`, whose tensors live in the state.

This is `torch.func.functional_call`, extended to any module that trains in plain torch:

- a `Blueprint` is the one instance of the module, without its weights, and a map of where they belong;
- a `Loan` puts the state's tensors into that instance for one call, and undoes the call's side effects;
- a `Skeleton` is the interface to both: `apply(variables, function)`, in training or evaluation mode;
- `transformed` keeps the module's code right under `vmap`, and under a derivative of its gradient.
"""

from core.model.blueprint import Variables
from core.model.skeleton import Skeleton
from core.model.variables import call, initialize, materialize

__all__ = ["call", "materialize"]
