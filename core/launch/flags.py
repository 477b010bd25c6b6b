"""Parses the command line."""

import dataclasses
import importlib
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from core.config import flatten
from core.errors import UserError, suggest
from core.launch.project import Project
from core.launch.request import MODES, Request

_HOMES = {"extend": "train", "resume_from": "train", "sweep": "sweep", "vmap": "sweep"}
_HOMES |= dict.fromkeys(("input", "embed", "output"), "predict")
_OVERRIDE = "--config."


def _define(project: Project) -> flags.FlagValues:
    values = flags.FlagValues()
    texts = {
        "config": "A config's name, or a .py or .json file. By default the workdir's own, or demo.",
        "workdir": "The run's folder. By default a new one under runs/.",
        "mode": "One of the modes below. By default train.",
        "device": "cpu, cuda or cuda:N. By default a GPU if there is one.",
        "weights": "Which of a run's weights to take: best or last. By default the best, if any.",
        "resume_from": "A checkpoint, or a run's folder, to branch a new workdir from.",
        "input": "The file or folder to predict for.",
        "output": "A .npy file for the embeddings of --input, a row for each printed line.",
        "sweep": 'The grid, such as "seed=0,1,2;optim.lr=0.1,0.03".',
        "vmap": "Whether a sweep's runs train as one program: on, off, or auto, which times both.",
        **project.predict_flags,
    }
    for name, text in texts.items():
        flags.DEFINE_string(name, "", text, flag_values=values)
    flags.DEFINE_bool("extend", False, "Lets a run go on with a larger train.epochs.", flag_values=values)
    if "embed" not in texts:
        flags.DEFINE_bool("embed", False, "Adds an embedding to each prediction.", flag_values=values)
    flags.DEFINE_bool("help", False, "Shows this text.", flag_values=values, short_name="h")
    return values


def parse(project: Project, arguments: Sequence[str]) -> Request:
    """Reads the arguments after the program's name."""
    values = _define(project)
    try:
        arguments = values.read_flags_from_files(list(arguments))
        pairs = [x.removeprefix(_OVERRIDE).partition("=") for x in arguments if x.startswith(_OVERRIDE)]
        leftover = values(["main", *(x for x in arguments if not x.startswith(_OVERRIDE))])[1:]
    except flags.UnrecognizedFlagError as error:
        known = [f"--{name}" for name in values] + [_OVERRIDE + key for key in flatten(project.defaults())]
        tails = [flag for flag in known if flag.endswith(f".{error.flagname}")]
        hint = f" Did you mean {' or '.join(tails)}?" if tails else suggest(f"--{error.flagname}", known)
        raise UserError(f"There is no flag --{error.flagname}.{hint} --help lists the flags.") from error
    except flags.Error as error:
        raise UserError(str(error)) from error
    if leftover:
        bare = [key for key, equals, _ in pairs if not equals]
        example = f"{_OVERRIDE}{bare[0]}={leftover[0]}" if bare else "--flag=VALUE"
        raise UserError(f"Unexpected argument {leftover[0]!r}. Join a flag and its value with '=': {example}")

    own: dict[str, Any] = {name: values[name].value for name in project.predict_flags if values[name].present}
    mode = values.mode or "train"
    if mode not in MODES:
        raise UserError(f"--mode is {mode!r}, but must be one of {', '.join(MODES)}.{suggest(mode, MODES)}")
    for name, home in (_HOMES | dict.fromkeys(own, "predict")).items():
        if values[name].value and mode != home:
            raise UserError(f"--{name} belongs to --mode={home}, but the mode is {mode}.")
    if values.vmap not in ("", "auto", "on", "off"):
        raise UserError(f"--vmap is {values.vmap!r}, but must be auto, on or off.")
    names = {field.name for field in dataclasses.fields(Request)} - {
        "mode",
        *project.predict_flags.keys() & {"embed", "output"},
    }
    plain: dict[str, Any] = {name: values[name].value for name in values if name in names}
    overrides = {key: text if equals else None for key, equals, text in pairs}
    return Request(**plain, mode=mode, overrides=overrides, predict_flags=own)


def usage(project: Project, leaves: Mapping[str, object]) -> str:
    """The text of --help, which ends with the chosen config's keys and values."""
    values = _define(project)

    def headline(name: str) -> str:
        module = importlib.import_module(f"{project.configs.__name__}.{name}")
        return (module.__doc__ or "").partition("\n")[0]

    sections: dict[str, Mapping[str, str]] = {
        "Flags": {f"--{name}": values[name].help or "" for name in values if name != "h"},
        "Modes": MODES,
        "Configs": {name: headline(name) for name in project.config_names()},
    }
    lines = [
        f"{project.name}: [--config=NAME_OR_FILE] [--config.KEY=VALUE ...] [--workdir=DIR] [--mode=MODE]"
    ]
    for title, rows in sections.items():
        width = max(map(len, rows))
        lines += ["", f"{title}:", *(f"  {name:<{width}}  {text}" for name, text in rows.items())]
    keys = "  ".join(f"{key}={value!r}".replace(" ", "") for key, value in leaves.items())
    wrapped = textwrap.fill(keys, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join([*lines, "", "Keys, with the chosen config's values:", wrapped])
