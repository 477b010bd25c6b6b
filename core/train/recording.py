"""Records a function of tensors as a plain list of operators, which then runs without its Python."""

import contextlib
import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from core import rng, tree
from core.errors import UnsupportedModule, UserError, first_line
from core.isolation import isolated
from core.model.transformed import Transformed
from core.torch_internals import TorchDispatchMode, compiled_graph, pytree, underlying, writes_to

_log = logging.getLogger(__name__)
_kind_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class _Record(NamedTuple):
    """A graph, the numbers of the arguments that it takes, and the result with numbers for its tensors."""

    run: Callable[..., Any]
    used: list[int]
    result_places: Any
    draws: bool

    def __call__(self, tensors: list[Tensor]) -> Any:
        return _rebuilt(self.result_places, [*tensors, *self.run(*map(tensors.__getitem__, self.used))])


class Recorded:
    """A function whose arguments and result are nests of dicts, lists and tuples, with tensors as leaves.

    Each layout of the arguments, with their shapes, has a record of its own. So a call runs the same kernels
    whatever ran before it.

    Args:
        backend: Compiles each record with this backend of `torch.compile`.
        fallback: What to log, before the reason, about a layout that cannot be recorded.
        may_draw: False makes no record of a function that draws random numbers.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        backend: str | None = None,
        fallback: str,
        may_draw: bool = True,
    ) -> None:
        self._may_draw = may_draw
        self._function = function
        self._backend = backend
        self._fallback = fallback
        self._records: dict[Any, _Record | None] = {}

    def __call__(self, *args: Any, seeding: Callable[[], Any] = contextlib.nullcontext) -> Any:
        """The function's result. It is None if a tensor requires a gradient, or if there can be no record.

        Args:
            seeding: Makes the context for a record that draws random numbers.
        """
        leaves: list[Tensor] = []
        layout: list[Any] = []
        _flatten(args, leaves, layout)
        key = (*layout, *map(_kind_of, leaves), *map(Tensor.stride, leaves))
        record = self._records.get(key)
        if record is None and key not in self._records and not tree.requires_grad(leaves):
            record = self._records[key] = self._try_to_record(args, leaves)
        if record is None:
            return None
        with seeding() if record.draws else contextlib.nullcontext():
            return record(leaves)

    def _try_to_record(self, args: Any, leaves: list[Tensor]) -> _Record | None:
        device = next((x.device for x in leaves if not x.is_cpu), None)
        try:
            with isolated(rng.TRIAL_KEY, device, torch.get_default_dtype()):
                record = self._record(args, leaves)
                record(leaves)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UserError) as error:  # The caller's other way raises a true mistake again.
            _log.info("%s %s", self._fallback, first_line(error))
            return None
        return record

    def _record(self, args: Any, leaves: list[Tensor]) -> _Record:
        from torch.fx.experimental.proxy_tensor import make_fx

        argument_places = pytree.tree_unflatten(range(len(leaves)), pytree.tree_structure(args))
        result_places = []
        memory = _Memory(leaves)

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            generators = rng.library_states()
            with memory, Transformed():  # It refuses the reading of values that torch would let pass.
                result = self._function(*_rebuilt(argument_places, list(tensors)))
            if rng.library_states() != generators:
                raise UnsupportedModule("The step draws from numpy or from Python's random.")
            # Results are numbered after the arguments, and one that is an argument stays out of the record.
            distinct = {id(x): x for x in (*tensors, *pytree.tree_leaves(result))}
            places = {identity: place for place, identity in enumerate(distinct)}
            result_places.append(pytree.tree_map(lambda x: places[id(x)], result))
            return list(distinct.values())[len(tensors) :]

        # A tensor that stands in two places here may be two tensors later, so each place gets its own object.
        graph = make_fx(flat_function)(*(x.detach() for x in leaves))
        used = _prune(graph)
        memory.check_constants(graph)
        draws = any(_draws(node.target) for node in graph.graph.nodes)
        if draws and not self._may_draw:
            raise UnsupportedModule("It draws random numbers.")
        run = compiled_graph(graph, [leaves[i] for i in used], self._backend) if self._backend else graph
        return _Record(run, used, result_places[0], draws)


class _Memory(TorchDispatchMode):
    """Follows the memory of a function's arguments, and of what it computes, while it is being recorded.

    Under such a mode, torch also records `x.data`, which would otherwise keep the values that it first had.
    """

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self._of_arguments = _storages(arguments)
        self._varying = set(self._of_arguments)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = [args[place] if place < len(args) else kwargs.get(name) for place, name in writes_to(func)]
        if _storages(written) & self._of_arguments:  # Recording and the trial would each repeat the write.
            raise UnsupportedModule(f"The step changes its state or its batch in place, with {func}.")
        result = func(*args, **kwargs)
        self._varying |= _storages(result) - _storages((args, kwargs))
        return result

    def check_constants(self, graph: Any) -> None:
        """Refuses a graph that holds a view of such memory as a constant, since no operator made the view."""
        names = [node.target for node in graph.graph.find_nodes(op="get_attr")]
        if _storages([getattr(graph, name) for name in names]) & self._varying:
            raise UnsupportedModule("The step wraps a tensor's memory anew, as nn.Parameter does.")


def _storages(nest: Any) -> set[StorageWeakRef]:
    """The memory of a nest's tensors. The references keep none of it, and equal no later one."""
    dense = [x for x in pytree.tree_leaves(nest) if isinstance(x, Tensor) and x.layout == torch.strided]
    return {StorageWeakRef(underlying(x).untyped_storage()) for x in dense}


def _draws(called: Any) -> bool:
    """Whether an operator may draw from torch's generators. Those of other libraries need not say so."""
    is_known = getattr(called, "namespace", "aten") in ("aten", "prim", "prims", "profiler", "purestep")
    return not is_known or torch.Tag.nondeterministic_seeded in getattr(called, "tags", ())


def _prune(graph: Any) -> list[int]:
    """Removes what no result needs from a recorded graph, and gives the numbers of the inputs that stay."""
    for node in graph.graph.nodes:
        if _holds_for_the_example_only(node):
            raise RuntimeError(f"A record of {node.target} would hold for one batch only.")
    graph.graph.eliminate_dead_code()
    inputs = graph.graph.find_nodes(op="placeholder")
    used = [place for place, node in enumerate(inputs) if node.users]
    for node in inputs:
        if not node.users:
            graph.graph.erase_node(node)
    graph.recompile()
    return used


def _holds_for_the_example_only(node: Any) -> bool:
    """Whether a node has a shape that depends on values, or a generator whose seeding was not recorded."""
    if node.target is torch.ops.aten.index.Tensor:
        return any(index is not None and index.meta["val"].dtype == torch.bool for index in node.args[1])
    has_generator = node.kwargs.get("generator") is not None
    return has_generator or torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())


# Torch's pytree does the same as these, but takes as long as a small model's compiled step.


def _flatten(nest: Any, leaves: list[Tensor], layout: list[Any]) -> None:
    is_dict = isinstance(nest, dict)
    layout.append(tuple(nest) if is_dict else len(nest))
    for child in nest.values() if is_dict else nest:
        if isinstance(child, (dict, list, tuple)):
            layout.append(len(leaves))
            _flatten(child, leaves, layout)
        else:
            leaves.append(child)


def _rebuilt(places: Any, tensors: list[Tensor]) -> Any:
    """The nest of numbers, with the tensor of each number in its place."""
    if isinstance(places, dict):
        return {key: tensors[x] if type(x) is int else _rebuilt(x, tensors) for key, x in places.items()}
    children = [tensors[x] if type(x) is int else _rebuilt(x, tensors) for x in places]
    return places._make(children) if hasattr(places, "_make") else type(places)(children)
