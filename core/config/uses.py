"""Looks through source code for the config keys that it may read."""

import ast
import collections
import contextlib
import re
from collections.abc import Collection, Iterable

_CONFIG = re.compile(r"(?i)conf|cfg|^c\b")
_WHOLE = "*"
_READING_ALL = ("items", "values", "to_dict")


def _name(node: ast.AST) -> str:
    """What an expression ends in: "optim" for `optim`, `c.optim`, `c["optim"]` and `c.get("optim")`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(name)), *_]):
            return name
    return ""


def _section(node: ast.AST) -> str:
    """The name of what is taken from a config, as far as names tell: `splits["train"]` is no section."""
    if isinstance(node, ast.Attribute | ast.Subscript) and _CONFIG.search(ast.unparse(node.value)):
        return _name(node)
    return ""


class _SourceUses:
    """What one source text reads from what. A local name for a section means nothing in another text.

    Attributes:
        read_from: For each attribute or key, the names of the things that it is taken from.
        other_names: For each section, the variables that it is assigned to.
        passed_on: The sections that are arguments of a call.
    """

    def __init__(self, source: str) -> None:
        self.read_from: dict[str, set[str]] = collections.defaultdict(set)
        self.other_names: dict[str, set[str]] = collections.defaultdict(set)
        self.passed_on: set[str] = set()
        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)):
                self._note_read(node)
                self._note_handover(node)

    def reads(self, section: str, name: str) -> bool:
        """Whether it takes `name` from the section, or takes the section whole."""
        holders = {section} | self.other_names[section]
        return bool(holders & (self.read_from[name] | self.read_from[_WHOLE]))

    def _note_read(self, node: ast.AST) -> None:
        match node:
            case ast.Attribute(value=holder, attr=name) if name in _READING_ALL:
                self.read_from[_WHOLE].add(_name(holder))
            case ast.keyword(arg=None, value=holder):
                self.read_from[_WHOLE].add(_name(holder))
            case ast.Attribute(value=holder, ctx=ast.Load()) | ast.Subscript(value=holder, ctx=ast.Load()):
                self.read_from[_name(node)].add(_name(holder))
            case ast.Call(func=ast.Attribute(value=holder, attr="get")):
                self.read_from[_name(node)].add(_name(holder))
            case ast.Call(func=ast.Name(id="getattr"), args=[holder, ast.Constant(value=str(name)), *_]):
                self.read_from[name].add(_name(holder))

    def _note_handover(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value in zip(targets, values, strict=False):
                    self.other_names[_section(value)].add(_name(target))
            case ast.Assign(targets=[target], value=value):
                self.other_names[_section(value)].add(_name(target))
            case ast.Call(args=args, keywords=keywords):
                given = [*args, *(keyword.value for keyword in keywords)]
                self.passed_on |= set(map(_section, given))


class Uses:
    """What some code reads of a config, by names alone. It may see a use where there is none."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = [_SourceUses(source) for source in sources]

    def may_read(self, key: str, known: Collection[str]) -> bool:
        """Whether the code takes the key from its section, or takes the section whole.

        Args:
            known: The project's real keys.
        """
        path, _, name = key.rpartition(".")
        if self._mentions(key):
            return True
        if not path:
            return False
        section = path.rpartition(".")[2]
        if any(source.reads(section, name) for source in self._sources):
            return True
        # A function that is given the section may call it anything, and may be a library's.
        is_passed_on = any(section in source.passed_on for source in self._sources)
        is_new_section = not any(other.startswith(f"{path}.") for other in known)
        return is_passed_on and (is_new_section or self._mentions(name))

    def _mentions(self, name: str) -> bool:
        return any(source.read_from[name] for source in self._sources)
