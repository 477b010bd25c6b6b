"""The output layer and the label names of a network that was trained as a classifier."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from core import rng
from core.backbones import hub, libraries
from core.backbones.describing import as_user_error, describe_images, pretrained_tensors
from core.backbones.networks import ImageBackbone
from core.data.folders import numbered
from core.errors import UserError
from core.spec import Spec
from core.tree import Params


def pretrained_classifier(name: str, prefix: str, head: str) -> tuple[Params, Spec]:
    """A classifier as an `ImageBackbone` under a linear layer, checked against its library's logits.

    Args:
        name: As for `describe_images`.
        prefix, head: The names under which a model holds those two.

    Returns:
        Their tensors, and a spec with the "classes", "multi_label" and the description.
    """
    description = describe_images(name)
    snapshot = hub.fetch_configs(name)
    with as_user_error(name), rng.seeded(rng.key(0)), torch.no_grad():
        whole, layers = libraries.load_classifier(description)
        is_regression = snapshot.settings.get("problem_type") == "regression"
        if not layers or len(layers[0].weight) < 2 or is_regression:
            raise UserError(
                f"{name} has no head that chooses among classes. Train one, with --config.model.name={name}."
            )
        # The library averages the logits of several heads, which read one feature or a part of it each.
        weight = torch.cat([layer.weight.flatten(1) for layer in layers], 1) / len(layers)
        weight = weight.unflatten(1, (-1, description["width"])).sum(1)
        bias = torch.stack([layer.bias for layer in layers]).mean(0)
        tensors = pretrained_tensors(description, prefix)
        backbone = ImageBackbone(description).eval()
        nn.ModuleDict({prefix: backbone}).load_state_dict(tensors)
        images = torch.randn(2, 3, description["view"]["size"], description["view"]["size"])
        outputs = whole.eval()(images)
        expected = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
        torch.testing.assert_close(
            backbone(images) @ weight.T + bias,
            expected,
            atol=1e-3 * float(expected.abs().max()),
            rtol=0,
            msg="its logits are not those of a linear layer on its pooled features",
        )
    spec = Spec(
        classes=_label_names(snapshot.settings, len(bias)),
        multi_label=snapshot.settings.get("problem_type") == "multi_label_classification",
        backbones={name: description},
    )
    return tensors | {f"{head}.weight": weight, f"{head}.bias": bias}, spec


def _label_names(settings: Mapping[str, Any], count: int) -> list[str]:
    """Those of a config.json, or numbers. One that repeats, as ImageNet's "crane" does, gets its number."""
    given = settings.get("id2label") or settings.get("label_names") or numbered(count)
    by_number = given if isinstance(given, dict) else dict(zip(numbered(count), given, strict=True))
    names = [str(by_number[number]).replace(f"LABEL_{number}", number) for number in numbered(count)]
    uses = collections.Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
