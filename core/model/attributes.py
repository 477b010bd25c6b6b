"""Everything that a module holds as Python objects, so that a call's changes can be seen and undone."""

import collections
import itertools
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from core.torch_internals import REGISTRIES

ABSENT = object()
"""The value at a place that its container does not have."""

_SEQUENCES = (list, collections.deque)


class Place(NamedTuple):
    """Where a module keeps a value: an attribute, a parameter, a buffer, or an item of a list or dict.

    Attributes:
        name: The dotted path from the root module.
        container: The index of the dict or list in `Attributes`.
        key: The key or position in that container.
    """

    name: str
    container: int
    key: Any


def _items(container: Any) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _package(value: object) -> str:
    return type(value).__module__.partition(".")[0]


class Attributes:
    """A snapshot of a module's attributes, at every depth, which it can be compared with and returned to.

    It covers the layers, the lists and dicts that they hold, and helper objects from a layer's own package.
    Other libraries' objects, such as loggers, are left alone.
    """

    def __init__(self, module: nn.Module) -> None:
        self._containers: list[Any] = []
        self._prefixes: list[str] = []
        self._indices: dict[int, int] = {}
        self._generators: dict[str, tuple[torch.Generator, torch.Tensor]] = {}
        for path, layer in module.named_modules():
            self._add(vars(layer), f"{path}." if path else "", _package(layer))
        self._recorded = [_items(container) for container in self._containers]
        # Live views of the containers, and their contents at this moment, for a quick comparison.
        self._views = [x.values() if isinstance(x, dict) else x for x in self._containers]
        self._sizes = list(map(len, self._views))
        self._values = list(itertools.chain.from_iterable(self._views))

    def _add(self, container: Any, prefix: str, package: str) -> None:
        """Records a dict or list, and recursively those inside it. `package` is that of its layer's class."""
        if id(container) in self._indices:
            return
        self._indices[id(container)] = len(self._containers)
        self._containers.append(container)
        self._prefixes.append(prefix)
        for key, value in _items(container).items():
            # A registry's keys are attribute names, so it adds nothing to a dotted path.
            inner = prefix if key in REGISTRIES else f"{prefix}{key}."
            if isinstance(value, (dict, *_SEQUENCES)):
                self._add(value, inner, package)
            elif isinstance(value, torch.Generator):
                self._generators[f"{prefix}{key}"] = (value, value.get_state())
            elif isinstance(value, nn.Module | torch.Tensor) or not hasattr(value, "__dict__"):
                continue
            elif isinstance(value, types.SimpleNamespace) or _package(value) == package:
                self._add(vars(value), inner, package)

    def place(self, container: Any, key: Any) -> Place:
        """The place of a key in one of the module's dicts, such as `vars(layer)`."""
        return self._place(self._indices[id(container)], key)

    def _place(self, container: int, key: Any) -> Place:
        return Place(f"{self._prefixes[container]}{key}", container, key)

    def recorded(self) -> Iterator[tuple[Place, Any]]:
        """Every place, with its value when the snapshot was taken."""
        for container, items in enumerate(self._recorded):
            for key, value in items.items():
                yield self._place(container, key), value

    def original(self, place: Place) -> Any:
        """The recorded value at a place."""
        return self._recorded[place.container].get(place.key, ABSENT)

    def changes(self) -> dict[Place, Any]:
        """The places whose values are no longer the recorded objects, with their values now."""
        # This runs at every step, so the usual answer is found without a loop in Python.
        values = itertools.chain.from_iterable(self._views)
        if list(map(len, self._views)) == self._sizes and all(map(operator.is_, values, self._values)):
            return {}
        changed = {}
        for index, (view, before) in enumerate(zip(self._views, self._recorded, strict=True)):
            if len(view) == len(before) and all(map(operator.is_, view, before.values())):
                continue
            now = _items(self._containers[index])
            for key in before | now:
                if now.get(key, ABSENT) is not before.get(key, ABSENT):
                    changed[self._place(index, key)] = now.get(key, ABSENT)
        return changed

    def assign(self, values: Mapping[Place, Any]) -> None:
        """Puts values at their places. `ABSENT` removes one."""
        for place, value in values.items():
            container = self._containers[place.container]
            if not isinstance(container, dict):
                items = _items(container) | {place.key: value}
                container.clear()
                container.extend(x for x in items.values() if x is not ABSENT)
            elif value is ABSENT:
                container.pop(place.key, None)
            else:
                container[place.key] = value

    def undo(self, changes: Mapping[Place, Any]) -> None:
        """Returns the module to the snapshot, given its `changes`."""
        changed_sequences = set()
        for place in changes:
            if isinstance(self._containers[place.container], dict):
                self.assign({place: self.original(place)})
            else:
                changed_sequences.add(place.container)
        for index in changed_sequences:  # Positions shift, so a sequence is refilled whole.
            self._containers[index].clear()
            self._containers[index].extend(self._recorded[index].values())

    def rewind_generators(self) -> list[str]:
        """Returns the module's own random generators to the snapshot, and names those that had moved."""
        moved = []
        for name, (generator, state) in self._generators.items():
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)
                moved.append(name)
        return moved
