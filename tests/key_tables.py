"""Prints docs/keys.md, from the meanings that stand beside the defaults: `make pages`."""

from core.config import base_config, flatten
from core.config.keys import meanings
from tests.projects.registry import PROJECTS

INTRODUCTION = """# Config keys

`make pages` writes this page from the code. The values are the defaults, which a named config changes;
`--help` shows those of the chosen one. [configs.md](configs.md) says how to set them.
"""


def table(config, keys):
    values = flatten(config)
    described = meanings(config)
    rows = [f"| `{key}` | `{values[key]!r}` | {described[key]} |" for key in keys]
    escaped = [row.replace("<", "\\<").replace("*", "\\*") for row in rows]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *escaped])


def page():
    shared = base_config()
    common = {key: (value, meanings(shared)[key]) for key, value in flatten(shared).items()}
    parts = [INTRODUCTION, f"## Every project\n\n{table(shared, meanings(shared))}\n"]
    for name, project in PROJECTS.items():
        config = project.defaults()
        own = [key for key, x in flatten(config).items() if common.get(key) != (x, meanings(config)[key])]
        parts.append(f"## {name}\n\n{table(config, own)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
