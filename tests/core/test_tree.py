import pytest
import torch

from core import tree


def test_flatten_round_trips_with_empty_dicts():
    nested = {"a": {"b.c": torch.ones(1), "empty": {}}, "d": torch.zeros(2)}
    assert list(tree.flatten(nested)) == ["a/b.c", "d"]
    assert tree.unflatten(tree.flatten(nested), nested) == nested


@pytest.mark.parametrize("route", ["cpu", "gpu", "vmap"])
def test_arithmetic_on_every_route(route, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        {"w": torch.randn(2, 3, generator=generator), "s": torch.randn(2, generator=generator)} for _ in "ab"
    )

    def compute(a, b, s):
        return tree.add_scaled(a, b, s), tree.lerp(a, b, s), tree.global_norm(a)

    scales = torch.tensor([0.25, 0.75], dtype=torch.float64)
    if route == "gpu":
        monkeypatch.setattr(tree, "on_host", lambda _: False)
    if route == "vmap":
        added, mixed, norms = torch.func.vmap(compute)(a, b, scales)
        added = {k: x[1] for k, x in added.items()}
        mixed = {k: x[1] for k, x in mixed.items()}
        norm = norms[1]
    else:
        added, mixed, norm = compute(
            {k: x[1] for k, x in a.items()}, {k: x[1] for k, x in b.items()}, scales[1]
        )
    torch.testing.assert_close(added, {k: a[k][1] + 0.75 * b[k][1] for k in a})
    torch.testing.assert_close(mixed, {k: 0.25 * a[k][1] + 0.75 * b[k][1] for k in a})
    torch.testing.assert_close(norm, (a["w"][1].square().sum() + a["s"][1] ** 2).sqrt())
