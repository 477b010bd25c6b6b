"""Keys that follow other keys, through ml_collections' `get_ref`."""

import copy

from ml_collections import ConfigDict, FieldReference


class Config(ConfigDict):
    """A `ConfigDict` whose links go one way: after `c.b = c.get_ref("a")`, setting b leaves a alone."""

    def get_ref(self, key: str) -> FieldReference:
        return super().get_ref(key).identity()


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


def followed_keys(config: ConfigDict) -> set[str]:
    """The keys from which others take their values."""
    linked = references(config)
    # `has_cycle` says whether the search meets a reference that it was told it had visited.
    return {
        key
        for key, reference in linked.items()
        if any(other.has_cycle({id(reference)}) for name, other in linked.items() if name != key)
    }
