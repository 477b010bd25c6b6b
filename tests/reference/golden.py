"""Reads the numbers that the original implementations gave."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import torch

from tests.reference import fill


class Golden:
    """A project's reference cases, by name. Each has settings, inputs, the weights' shapes, and outputs."""

    def __init__(self, project):
        folder = Path(os.environ.get("REFERENCE_DIR", Path(__file__).parent))
        content = json.loads((folder / f"{project}.json").read_text())
        self.seed = content["seed"]
        self.cases = content["cases"]

    def named(self, *prefixes):
        return [name for name in self.cases if name.startswith(prefixes)]

    def inputs(self, case):
        def make(name, recipe):
            if "normal" in recipe:
                return torch.from_numpy(fill.normal(name, recipe["normal"], self.seed))
            return torch.tensor(recipe["values"])

        return {name: make(name, recipe) for name, recipe in self.cases[case]["inputs"].items()}

    def weights(self, case):
        filled = fill.state_dict(self.cases[case]["shapes"], self.seed)
        return {name: torch.from_numpy(value) for name, value in filled.items()}

    def check(self, case, outputs, tolerance=1e-4, looser=(), without=()):
        """Compares each output, within `tolerance` times its largest magnitude. Integers are exact.

        `looser` has other tolerances by the start of a name. The caller checks those of `without` itself.
        """
        for name, stored in self.cases[case]["outputs"].items():
            if name in without:
                continue
            share = next((looser[start] for start in looser if name.startswith(start)), tolerance)
            expected = np.asarray(stored)
            found = outputs[name]
            found = found.detach().numpy() if torch.is_tensor(found) else np.asarray(found)
            assert found.shape == expected.shape, name
            allowed = 0 if expected.dtype.kind == "i" else share * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, rtol=0, atol=allowed, err_msg=name)


def summaries(tensors, separator="_"):
    """Each tensor, with the L2 norm and first entries that stand for a large one."""
    found = {}
    for name, tensor in tensors.items():
        found[name] = tensor
        found[f"{name}{separator}norm"] = tensor.double().norm()
        found[f"{name}{separator}first8"] = tensor.flatten()[:8]
    return found


def record_outputs(module, **paths):
    """A dict that takes each named submodule's latest output."""
    found = {}

    def record(name, submodule, inputs, output):
        found[name] = output

    for name, path in paths.items():
        module.get_submodule(path).register_forward_hook(functools.partial(record, name))
    return found
