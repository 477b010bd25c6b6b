"""Keys that follow other keys, through ml_collections' `get_ref`."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict, FieldReference

_patching = threading.RLock()


class _Alias(FieldReference):
    """A reference that knows that it is not the original. Setting it sets the original, as usual."""

    def set(self, value: Any, type_safe: bool = True) -> None:
        original = getattr(self, "_value", None)
        if isinstance(original, FieldReference):
            original.set(value, type_safe)
        else:
            super().set(value, type_safe)


@contextlib.contextmanager
def marking_aliases() -> Iterator[None]:
    """While a config is being written, records which end of each `get_ref` is the original.

    After `c.b = c.get_ref("a")`, ml_collections holds one object under both keys, so a flag for b would
    change a as well.
    """
    with _patching:
        get_ref = ConfigDict.get_ref
        ConfigDict.get_ref = lambda section, key: _Alias(get_ref(section, key))
        try:
            yield
        finally:
            ConfigDict.get_ref = get_ref


def references(config: ConfigDict, prefix: str = "") -> dict[str, FieldReference]:
    """The leaves that are references, by dotted key."""
    found: dict[str, FieldReference] = {}
    for name, field in config.items(preserve_field_references=True):
        value = field.get() if isinstance(field, FieldReference) else field
        if isinstance(value, ConfigDict):
            found |= references(value, f"{prefix}{name}.")
        elif isinstance(field, FieldReference):
            found[prefix + name] = field
    return found


def copy_links(source: ConfigDict, target: ConfigDict, *, only_unset: bool = False) -> None:
    """Links the keys of `target`, which has the same values, as those of `source` are linked.

    Args:
        only_unset: Copies the placeholders alone, which is what gives them their types.
    """
    for key, reference in copy.deepcopy(references(source)).items():
        if only_unset and reference.get() is not None:
            continue
        path, _, name = key.rpartition(".")
        section = target[path] if path else target
        with section.unlocked():
            del section[name]
            section[name] = reference


def stop_following(config: ConfigDict, key: str) -> None:
    """Frees an alias from its original, so that it can be set alone."""
    reference = references(config).get(key)
    if isinstance(reference, _Alias):
        FieldReference.set(reference, reference.get(), type_safe=False)


def followed_keys(config: ConfigDict) -> set[str]:
    """The keys from which others take their values."""
    linked = references(config)
    # `has_cycle` says whether the search meets a reference that it was told it had visited.
    return {
        key
        for key, reference in linked.items()
        if any(other.has_cycle({id(reference)}) for name, other in linked.items() if name != key)
    }
