"""Each private name of torch does what the source relies on, and only one module uses any."""

import ast
import inspect

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from core import torch_internals as internals
from tests.conftest import ROOT

# Those of Python's named tuples, `pickle` and `os`.
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_make", "_Unpickler", "_exit"}


def private_names(source):
    """The private attributes and modules that a file uses and does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    used = set()
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            used.update(part for path in paths if path.startswith("torch") for part in path.split("."))
    return {name for name in used - defined - NOT_TORCHS if name.startswith("_") and not name.endswith("__")}


def test_no_other_module_uses_a_private_name():
    assert {"_lazy_clone", "_pytree", "_buffers"} <= private_names(inspect.getsource(internals))
    files = [
        path for package in ("core", "projects", "third_party") for path in (ROOT / package).rglob("*.py")
    ]
    found = {
        str(path.relative_to(ROOT)): private_names(path.read_text())
        for path in files
        if "torch" in path.read_text()
    }
    assert {name: names for name, names in found.items() if names}.keys() == {"core/torch_internals.py"}, (
        found
    )


def test_every_name_is_tested_here():
    source = (ROOT / "tests/core/test_torch_internals.py").read_text()
    body = ast.parse(inspect.getsource(internals)).body
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    assert [name for name in names if name[0] != "_" and f"internals.{name}" not in source] == []


def test_lists_and_nests():
    assert internals.foreach("add")([torch.ones(1)], [torch.ones(1)])[0] == 2
    assert internals.pytree.tree_map_only(int, str, {"a": (1, [2.0])}) == {"a": ("1", [2.0])}


def test_the_fused_kernels():
    def after(kernel, moments, **options):
        param = torch.ones(1)
        kernel(
            [param], [torch.full((1,), 2.0)], *moments, lr=0.1, weight_decay=0.5, maximize=False, **options
        )
        return float(param)

    def adam(kernel):
        moments = [[torch.zeros(1)], [torch.zeros(1)], [], [torch.ones(())]]
        return after(kernel, moments, beta1=0.9, beta2=0.99, eps=0.0, amsgrad=False)

    sgd = {"momentum": 0.5, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    assert after(internals.fused_sgd, [[torch.ones(1)]], **sgd) == pytest.approx(1 - 0.1 * (0.5 + 2.5))
    assert (adam(internals.fused_adam), adam(internals.fused_adamw)) == pytest.approx((0.9, 0.85))


def test_modules():
    norm = nn.BatchNorm1d(2, track_running_stats=False)
    assert isinstance(norm, internals.BatchNormBase) and isinstance(
        nn.InstanceNorm2d(2), internals.InstanceNormBase
    )
    assert internals.own_buffers(norm)["running_mean"] is None
    params, buffers, layers = (getattr(norm, name) for name in internals.REGISTRIES)
    assert "bias" in params and "running_var" in buffers and not layers
    assert not internals.has_backward_hooks(norm)
    for register in (
        norm.register_full_backward_hook,
        norm.register_full_backward_pre_hook,
        norm.bias.register_hook,
        norm.bias.register_post_accumulate_grad_hook,
    ):
        with register(print):
            assert internals.has_backward_hooks(norm)


def test_writes():
    source = torch.ones(2)
    copy = internals.lazy_clone(source)
    before = internals.version(copy)
    assert copy.sum() == 2 and internals.still_shares(copy, source)
    assert (
        internals.storage_identity(source[1:])
        == internals.storage_identity(source)
        != internals.storage_identity(copy)
    )
    copy.add_(1)
    assert internals.version(copy) > before and not internals.still_shares(copy, source) and source.sum() == 2


def test_what_a_function_mode_is_given():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda ctx, gradient: gradient)

    def function(x):
        with Watching():
            return Same.apply(layer(x)).sum()

    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    grad(function)(torch.ones(2))
    assert internals.apply_custom_function in seen and internals.weight_norm in seen


def test_transforms_and_their_levels():
    def inner(x):
        assert internals.in_transform() and not internals.in_forward_mode()
        assert internals.transforms() == ["Grad", "Vmap", "Grad"] and internals.current_level() == 3
        assert len(list(internals.layers(x))) == 4 and internals.underlying(x).shape == (2,)
        assert internals.below_level(x, 1) is None
        with internals.outside_transforms():
            assert not internals.in_transform()
        assert internals.underlying(internals.empty_for_every_member(torch.ones(3))).shape == (2, 3)
        return x * internals.at_level(internals.below_level(x, 3), 3)

    # The inner gradient of x · constant(x) is x, whose own is 1.
    assert grad(lambda x: vmap(grad(inner))(x).sum())(torch.ones(2)).tolist() == [1, 1]
    assert not internals.in_transform() and internals.current_level() == 0
    with forward_ad.dual_level():
        assert internals.in_forward_mode() and internals.in_transform()


def test_the_compiler():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    make_fx(lambda x: graphs.append(internals.is_recording()) or x)(torch.ones(1))
    assert graphs.pop() and not internals.is_recording()
    is_compiling = internals.never_compiled(torch.compiler.is_compiling)
    assert not torch.compile(lambda: is_compiling(), backend="eager")()
    compiled = internals.with_graph_limit(torch.compile(lambda x: x + 1, backend=backend, dynamic=False), 20)
    for size in range(12):
        compiled(torch.ones(size))
    assert len(graphs) == 12


def test_the_operator_that_reads_a_number():
    assert internals.read_number(torch.tensor(2.0)) == 2


def test_the_operator_that_conjugates():
    assert internals.conjugate(torch.tensor(1j)).is_conj()


def test_a_dispatch_mode_sees_each_operator():
    seen = []

    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Noting():
        torch.ones(1).neg()
    assert seen == [torch.ops.aten.ones.default, torch.ops.aten.neg.default]


def test_a_recorded_graph_is_compiled_by_name():
    graph = make_fx(lambda x: [x + 1])(torch.ones(1))
    assert internals.compiled_graph(graph, [torch.ones(1)], "aot_eager")(torch.zeros(1)) == [1]


def test_a_backward_pass_starts_from_the_given_slope():
    x = torch.tensor(3.0, requires_grad=True)
    internals.backward_from(x.square(), torch.tensor(0.5, dtype=torch.float64))
    assert x.grad == 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="There is no oneDNN.")
def test_onednns_linear():
    assert internals.onednn_linear(torch.ones(1, 3), torch.ones(1, 3), torch.ones(1)) == 4


def test_what_an_operator_writes_to():
    aten = torch.ops.aten
    assert [internals.writes_to(x) for x in (aten.add.Tensor, aten.add_.Tensor)] == [[], [(0, "self")]]
    assert internals.writes_to(aten.add.out)[0][1] == "out"


def test_a_subclass_without_memory_sees_its_conversion():
    class Seeing(torch.Tensor):
        __torch_function__ = internals.without_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(float(func is internals.convert)).double()

    assert internals.wrapper_subclass(Seeing, (), dtype=torch.float32).double().item() == 1


def test_a_view_shares_memory_for_as_long_as_it_lives():
    x = torch.ones(2)
    views = [x[1:]]
    assert internals.is_shared(x)
    views.clear()
    assert not internals.is_shared(x)
