"""Prints docs/api.md, from the docstrings of the public names: `make pages`."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import core

INTRODUCTION = """# The public names

`make pages` writes this page from the docstrings. Later releases keep these names working.
You may import anything else from `core`, but it may change.
[The tutorial](tutorial.md) shows how they fit together.
"""
# Values that have no docstring of their own.
VALUES = {
    "IMAGE_SUFFIXES": "The suffixes of the files that count as images in a folder, in lower case.",
}


def public_modules():
    modules = (importlib.import_module(found.name) for found in pkgutil.walk_packages(core.__path__, "core."))
    return [module for module in modules if hasattr(module, "__all__")]


class Shown(str):
    def __repr__(self):
        return str(self)


def arguments(value):
    """Without the annotations, which the docstring says in words."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    shown = []
    for parameter in parameters:
        default = parameter.default
        if inspect.isfunction(default) or " at 0x" in repr(default) or repr(default) == "<factory>":
            default = Shown(getattr(default, "__name__", "..."))
        if parameter.name != "self" and not parameter.name.startswith("_"):
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown))


def as_markdown(docstring):
    """Sections such as "Args:" become lists, and examples and equations become code."""
    paragraphs = []
    is_in_section = False
    for paragraph in docstring.split("\n\n"):
        heading, _, rest = paragraph.partition("\n")
        if re.fullmatch(r"(Args|Attributes|Returns|Yields|Raises):", heading):
            paragraphs.append(heading)
            paragraph, is_in_section = rest, True
        elif not paragraph.startswith("    "):
            is_in_section = False
        if is_in_section:
            entries = re.split(r"\n(?=    [\w, *]+: )", paragraph)
            named = (re.sub(r"^([\w, *]+): ", r"`\1`: ", " ".join(entry.split())) for entry in entries)
            paragraphs.append("\n".join(f"- {entry}" for entry in named))
        elif paragraph.startswith((">>>", "    ")):
            paragraphs.append(f"```text\n{paragraph}\n```")
        else:
            paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def entry(name, value):
    if name in VALUES:
        return f"### `{name}`\n\n{VALUES[name]}"
    is_constructed = dataclasses.is_dataclass(value) or not getattr(value, "_is_protocol", False)
    parts = [f"### `{name}`", f"`{name}{arguments(value)}`" if is_constructed and arguments(value) else ""]
    parts.append(as_markdown(inspect.getdoc(value)))
    for member, found in vars(value).items() if inspect.isclass(value) else ():
        function = (
            getattr(found, "fget", None) or getattr(found, "func", None) or getattr(value, member, None)
        )
        if inspect.isfunction(function) and function.__doc__ and (member[0] != "_" or member == "__call__"):
            is_attribute = hasattr(found, "fget") or hasattr(found, "func")
            parts.append(f"#### `{name}.{member}{'' if is_attribute else arguments(function)}`")
            parts.append(as_markdown(inspect.getdoc(function)))
    return "\n\n".join(filter(None, parts))


def page():
    modules = public_modules()
    rows = [
        f"| [`{module.__name__}`](#{module.__name__.replace('.', '')}) | `{'`, `'.join(module.__all__)}` |"
        for module in modules
    ]
    parts = [INTRODUCTION + "\n| Module | Names |\n|---|---|\n" + "\n".join(rows)]
    for module in modules:
        parts += [f"## {module.__name__}", as_markdown(inspect.getdoc(module))]
        parts += [entry(name, getattr(module, name)) for name in module.__all__]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
