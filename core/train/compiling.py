"""`Recipe.compile`: a micro-batch's pass, compiled as far as it can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from core import distributed
from core.data import Batch
from core.state import State
from core.task import Context, Loss, Task
from core.torch_internals import with_graph_limit
from core.train.passes import Pass, PassResult
from core.train.recording import Recorded

_MAX_GRAPHS = 64


def can_record(task: Task) -> bool:
    """False if the task's passes stop to communicate, or to run a block again."""
    return distributed.world_size() == 1 and not task.recipe.recompute


class CompiledPass:
    """`Pass.plain`, compiled.

    Where the pass can be recorded, the forward and the backward pass are one graph. Otherwise the forward
    pass is compiled in pieces, with graph breaks.
    """

    def __init__(self, task: Task, loss: Loss, names: Sequence[str], backend: str) -> None:
        def compiled(function: Callable[..., Any]) -> Any:
            return with_graph_limit(torch.compile(function, backend=backend, dynamic=False), _MAX_GRAPHS)

        def whole(state: State, batch: Batch, context: Context, earlier: Any) -> PassResult:
            return eager.transformed(state, batch, context, earlier or None, 0, differentiated=False)

        eager = Pass(task, loss, names)
        self._whole = Recorded(whole, backend=backend, fallback="The model is compiled in pieces.")
        self._can_record = can_record(task)
        self._in_pieces = Pass(task, loss, names, compiled)

    def __call__(
        self, state: State, batch: Batch, context: Context, earlier: PassResult | None, remaining: int
    ) -> PassResult:
        read = {"params": state["params"], "buffers": state["buffers"], "loss_scale": state["loss_scale"]}
        result = self._whole(read, batch, context, earlier or ()) if self._can_record else None
        return result or self._in_pieces.plain(state, batch, context, earlier, remaining)
