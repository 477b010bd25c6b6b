"""The text of --help."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from core.config import flatten
from core.config.keys import meanings
from core.launch import flags
from core.launch.modes import MODES
from core.launch.project import Project

_LONGEST_NAME = 36


def usage(project: Project, config: ConfigDict) -> str:
    """The flags, modes and named configs, and then each key with its value in `config` and its meaning."""
    values = flags.define(project)
    described = meanings(config)
    listed = [values[name] for name in values if name != "h"] + flags.users_flags()
    sections = {
        "Flags (--helpfull adds absl's)": {f"--{flag.name}": flag.help or "" for flag in listed},
        "Modes": {name: mode.meaning for name, mode in MODES.items()},
        "Configs": {name: _headline(project, name) for name in project.config_names()},
        "Keys, with the chosen config's values": {
            f"{key}={value!r}".replace(", ", ","): described.get(key, "")
            for key, value in flatten(config).items()
        },
    }
    synopsis = "[--config=NAME_OR_FILE] [--config.KEY=VALUE ...] [--workdir=DIR] [--mode=MODE]"
    paragraphs = [_section(title, rows) for title, rows in sections.items()]
    return "\n\n".join([f"{project.name}: {synopsis}", *paragraphs])


def _headline(project: Project, name: str) -> str:
    return (project.config_module(name)["__doc__"] or "").partition("\n")[0]


def _section(title: str, rows: Mapping[str, str]) -> str:
    width = min(max(map(len, rows), default=0), _LONGEST_NAME)
    return "\n".join([f"{title}:", *(f"  {name:<{width}}  {text}".rstrip() for name, text in rows.items())])
