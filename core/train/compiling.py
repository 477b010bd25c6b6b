"""Records a function of tensors as a plain list of operators, and compiles a micro-batch's pass."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from core import distributed, rng
from core.data import Batch
from core.errors import UserError, first_line
from core.isolation import isolated
from core.model.skeleton import Wrapper, unwrapped
from core.state import State, device_of
from core.task import Context, Loss, Task
from core.torch_internals import pytree, with_graph_limit
from core.train.passes import Pass, PassResult

_log = logging.getLogger(__name__)
_MAX_GRAPHS = 64


def traced(function: Callable[..., Any], *example: Any, wrap: Wrapper = unwrapped) -> Callable[..., Any]:
    """The operators that `function` runs on `example`, as a function of other tensors of the same shapes.

    The arguments and the result are nests of tensors. Tracing raises a `RuntimeError` if any Python code
    reads one of their values.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    leaves, structure = pytree.tree_flatten(example)
    result_structures = []

    def flat_function(*tensors: Tensor) -> list[Tensor]:
        results, result_structure = pytree.tree_flatten(function(*pytree.tree_unflatten(tensors, structure)))
        result_structures.append(result_structure)
        return results

    # A tensor that stands in two places here may be two tensors later, so each place gets its own object.
    graph = make_fx(flat_function)(*(x.detach() for x in leaves))
    for node in graph.graph.nodes:
        if _holds_for_the_example_only(node):
            raise RuntimeError(f"A trace of {node.target} would hold for one batch only.")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    run = wrap(graph)
    return lambda *args: pytree.tree_unflatten(run(*pytree.tree_leaves(args)), result_structures[0])


def _holds_for_the_example_only(node: Any) -> bool:
    """Whether a node has a shape that depends on values, or a generator whose seeding was not traced."""
    if node.target is torch.ops.aten.index.Tensor:
        return any(index is not None and index.meta["val"].dtype == torch.bool for index in node.args[1])
    has_generator = node.kwargs.get("generator") is not None
    return has_generator or torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


class CompiledPass:
    """`Pass.plain`, compiled as far as it can be.

    Where the pass can be traced, the forward and the backward pass are one graph. Otherwise the forward pass
    is compiled in pieces, with graph breaks. The choice is made once for each set of shapes, which has graphs
    of its own, so that a batch runs the same kernels whatever ran before it.
    """

    def __init__(self, task: Task, loss: Loss, names: Sequence[str], backend: str) -> None:
        self._backend = backend
        self._whole = Pass(task, loss, names)
        self._in_pieces = Pass(task, loss, names, self._compile)
        # Such passes stop to communicate, or to run a block again.
        self._is_in_pieces = distributed.world_size() > 1 or bool(task.recipe.recompute)
        self._graphs: dict[Any, Callable[..., PassResult] | None] = {}

    def __call__(
        self, state: State, batch: Batch, context: Context, earlier: PassResult | None, remaining: int
    ) -> PassResult:
        if not self._is_in_pieces:
            read = {"params": state["params"], "buffers": state["buffers"], "loss_scale": state["loss_scale"]}
            arguments = (read, batch, context, earlier or ())
            leaves, structure = pytree.tree_flatten(arguments)
            key = (str(structure), *((x.shape, x.stride(), x.dtype, x.device) for x in leaves))
            if key not in self._graphs:
                self._graphs[key] = self._one_graph(arguments, device_of(state))
            graph = self._graphs[key]
            if graph:
                return graph(*arguments)
        return self._in_pieces.plain(state, batch, context, earlier, remaining)

    def _compile(self, function: Callable[..., Any]) -> Any:
        return with_graph_limit(torch.compile(function, backend=self._backend, dynamic=False), _MAX_GRAPHS)

    def _one_graph(
        self, arguments: tuple[Any, ...], device: torch.device
    ) -> Callable[..., PassResult] | None:
        def run(state: State, batch: Batch, context: Context, earlier: Any) -> PassResult:
            return self._whole.transformed(state, batch, context, earlier or None, 0, differentiated=False)

        try:
            with isolated(rng.TRIAL_KEY, device, torch.get_default_dtype()):
                graph = traced(run, *arguments, wrap=self._compile)
                graph(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UserError) as error:  # A mistake in the task is raised again by the pieces.
            _log.info("The model is compiled in pieces. %s", first_line(error))
            return None
        return graph
