"""The command line and its --help. absl reads the flags, and leaves those of the config."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import app, flags
from absl.testing import flagsaver
from ml_collections import ConfigDict

from core.config import flatten
from core.config.keys import meanings
from core.config.overrides import Negated, Spaced
from core.errors import UserError, suggest
from core.launch.modes import MODES
from core.launch.project import Project
from core.launch.request import Request

_TEXTS = {
    "config": "A config's name, a .py file with an optional :ARGUMENT, or a .json or .yaml file of changes. "
    "By default the workdir's own, or demo.",
    "workdir": "The run's folder. By default a new one under runs/.",
    "mode": "What to do. By default train.",
    "device": "cpu, cuda or cuda:N. By default a GPU if there is one.",
    "weights": "Which of a run's weights to take: best or last. By default the best, if any.",
    "resume_from": "A checkpoint, or a run's folder, to branch a new workdir from.",
    "input": "The file or folder to predict for, or whose loss to attribute.",
    "output": "A .csv file for predictions, or a .npy file for their embeddings. Or a sweep's table.",
    "sweep": 'Values or ranges to try, such as "seed=0,1,2;optim.lr=loguniform(1e-4,1e-1)".',
    "vmap": "Whether a sweep's runs train as one program: on or off. By default off.",
    "metrics": "The columns of a sweep's table, such as train/top1,test/top1.",
}
_NUMBERS = {
    "trials": "How many points a sweep draws from its ranges.",
    "sweep_seed": "The seed of those draws. By default 0.",
    "parallel": "How many processes train a sweep's runs, each on a GPU of its own if there are enough.",
    "halving": "Successive halving: one in so many of a sweep's settings goes on at each rung. 0: off.",
    "step": "The step to replay. By default the first that was withheld, or was a spike.",
    "retrain": "Tests an attribution by so many retrainings, each without some examples.",
    "leave_out": "How many examples each of those leaves out. By default 1.",
}
_SWITCHES = {
    "extend": "Lets a run go on for longer than it was first set to.",
    "embed": "Adds an embedding to each prediction.",
}
_OVERRIDE = re.compile(r"--?(?P<no>no)?config\.(?P<key>[^=]*)(?:=(?P<value>.*))?", re.DOTALL)

_LONGEST_NAME = 36


def define(project: Project) -> flags.FlagValues:
    """The launcher's flags and the project's predict flags, which replace any of the same names."""
    values = flags.FlagValues()
    own = project.predict_flags
    for name, text in (_TEXTS | dict(own)).items():
        flags.DEFINE_string(name, "", text, flag_values=values)
    for name in [name for name in _NUMBERS if name not in own]:
        flags.DEFINE_integer(name, None, _NUMBERS[name], lower_bound=0, flag_values=values)
    for name in [name for name in _SWITCHES if name not in own]:
        flags.DEFINE_bool(name, False, _SWITCHES[name], flag_values=values)
    flags.DEFINE_bool("help", False, "Shows this text.", flag_values=values, short_name="h")
    return values


def users_flags() -> list[flags.Flag]:
    """The flags that code other than absl's and the launcher's has defined."""
    modules = flags.FLAGS.flags_by_module_dict()
    foreign = [name for name in modules if not name.startswith("absl.") and name != __name__]
    return [flag for name in foreign for flag in modules[name]]


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Leaves absl's global flags as they were, for a command line that is run inside another program."""
    app.define_help_flags()
    with flagsaver.flagsaver():
        yield


def parse(project: Project, arguments: Sequence[str]) -> Request:
    """Reads the arguments after the program's name, into a request and into absl's global flags."""
    values = define(project)
    launcher_names = list(values)
    user_flags = users_flags()
    _share(values)
    try:
        rest = values(["main", *arguments], known_only=True)[1:]
    except flags.Error as error:
        if not values["help"].value:  # Help needs none of the user's required flags.
            raise UserError(str(error)) from error
        rest = []
    flags.FLAGS.mark_as_parsed()
    for flag in user_flags:
        if values[flag.name] is not flag and values[flag.name].present and flag.name != "config":
            flag.parse(values[flag.name].value)  # It has the name of one of ours, so both get the value.

    own = {name: str(values[name].value) for name in project.predict_flags if values[name].present}
    fields = {field.name for field in dataclasses.fields(Request)} - project.predict_flags.keys()
    given: dict[str, Any] = {
        name: values[name].value for name in launcher_names if name in fields and values[name].present
    }
    given["mode"] = values["mode"].value or "train"
    given_user_flags = [flag for flag in user_flags if flag.present and flag.name not in launcher_names]
    request = Request(
        **given,
        overrides=_overrides(project, values, rest),
        own_flags={flag.name: flag.serialize() for flag in given_user_flags},
        predict_flags=own,
    )
    _check_mode(request)
    return request


def _share(values: flags.FlagValues) -> None:
    """Adds absl's and the user's flags to ours, and ours to theirs, where --helpfull and their code look."""
    ours = {name: values[name] for name in values if name not in flags.FLAGS and name not in ("h", "help")}
    for name in flags.FLAGS:
        flag = flags.FLAGS[name]
        if flag.name not in values and (flag.short_name or flag.name) not in values:
            values[flag.name] = flag
    for flag in ours.values():
        flags.DEFINE_flag(flag, module_name=__name__)


def _overrides(project: Project, values: flags.FlagValues, rest: Sequence[str]) -> dict[str, str | None]:
    """The text of each --config.KEY, or None if it has none. absl must have left no other arguments."""
    overrides: dict[str, str | None] = {}
    for before, argument in itertools.pairwise(["", *rest]):
        flag = _OVERRIDE.fullmatch(argument)
        waiting = _OVERRIDE.fullmatch(before)
        if flag and flag["no"] and flag["value"] is None:
            overrides[flag["key"]] = Negated("false")
        elif flag and not flag["no"]:
            overrides[flag["key"]] = flag["value"]
        elif waiting and overrides.get(waiting["key"]) is None and not argument.startswith("--"):
            overrides[waiting["key"]] = Spaced(argument)
        elif argument != "--":
            raise UserError(_unexpected(project, values, argument))
    return overrides


def _unexpected(project: Project, values: flags.FlagValues, argument: str) -> str:
    if not argument.startswith("-"):
        return f"Unexpected argument {argument!r}. Give it as --flag=VALUE."
    name = argument.lstrip("-").partition("=")[0]
    known = [f"--{flag}" for flag in values] + [f"--config.{key}" for key in flatten(project.defaults())]
    tails = list(dict.fromkeys(flag for flag in known if flag.endswith(f".{name}")))
    hint = f" Did you mean {' or '.join(tails)}?" if tails else suggest(f"--{name}", known)
    return f"There is no flag --{name}.{hint} --help lists the flags."


def _check_mode(request: Request) -> None:
    mode = request.mode
    if mode not in MODES:
        raise UserError(f"--mode is {mode!r}, but must be one of {', '.join(MODES)}.{suggest(mode, MODES)}")
    modes_of = {flag: ["predict"] for flag, value in request.predict_flags.items() if value}
    for name, row in MODES.items():
        for flag in row.flags:
            if getattr(request, flag) not in (None, "") and getattr(request, flag) is not False:
                modes_of.setdefault(flag, []).append(name)
    for flag, modes in modes_of.items():
        if mode not in modes:
            raise UserError(f"--{flag} belongs to --mode={' or '.join(modes)}, but the mode is {mode}.")


def usage(project: Project, config: ConfigDict) -> str:
    """The flags, modes and named configs, and then each key with its value in `config` and its meaning."""
    values = define(project)
    described = meanings(config)
    listed = [values[name] for name in values if name != "h"] + users_flags()
    docs = {name: project.config_module(name)["__doc__"] for name in project.config_names()}
    sections = {
        "Flags (--helpfull adds absl's)": {f"--{flag.name}": flag.help or "" for flag in listed},
        "Modes": {name: mode.meaning for name, mode in MODES.items()},
        "Configs": {name: (doc or "").partition("\n")[0] for name, doc in docs.items()},
        "Keys, with the chosen config's values": {
            f"{key}={value!r}".replace(", ", ","): described.get(key, "")
            for key, value in flatten(config).items()
        },
    }
    synopsis = "[--config=NAME_OR_FILE] [--config.KEY=VALUE ...] [--workdir=DIR] [--mode=MODE]"
    paragraphs = [_section(title, rows) for title, rows in sections.items()]
    return "\n\n".join([f"{project.name}: {synopsis}", *paragraphs])


def _section(title: str, rows: Mapping[str, str]) -> str:
    width = min(max(map(len, rows), default=0), _LONGEST_NAME)
    return "\n".join([f"{title}:", *(f"  {name:<{width}}  {text}".rstrip() for name, text in rows.items())])
