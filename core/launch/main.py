"""The entry points of projects and of small tools, which turn failures into messages and exit codes."""

import contextlib
import dataclasses
import gc
import os
import pkgutil
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TextIO

import absl.flags
from absl import app

from core.errors import Interrupted, RunError, UserError
from core.launch import flags, modes
from core.launch.job import Job, resolve
from core.launch.project import Project
from core.launch.request import Request
from core.launch.session import carrying_out, explained, session
from core.launch.torch_settings import keep_freed_memory
from core.paths import user_path
from core.reporting import logs


class _Exit(SystemExit):
    """Ends a command whose failure has been explained."""


def launch(project: Project) -> NoReturn:
    """Runs the process's command line as an absl program, and exits."""
    gc.freeze()  # The collector then skips torch's many objects, in the run and at its exit.
    program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]

    def main(job: Any) -> None:
        logs.quieten_libraries()
        _carry_out(job, program)

    app.run(main, flags_parser=lambda argv: _prepare(project, argv[1:], tuple(sys.orig_argv)))


def run(project: Project, arguments: Sequence[str]) -> int:
    """Runs a command line, given without the program's name, and returns its exit code."""
    try:
        with flags.restored():
            _carry_out(_prepare(project, arguments), ())
    except _Exit as end:
        return int(end.code or 0)
    return 0


def run_request(project: Project, request: Request) -> None:
    """Carries out a request as a command would, and exits if it fails."""
    with _reported(), session(project):
        job = resolve(project, request)
    _carry_out(job, ())


def _prepare(project: Project, arguments: Sequence[str], command_line: tuple[str, ...] = ()) -> Job:
    with _reported(), session(project):
        request = dataclasses.replace(flags.parse(project, arguments), command_line=command_line)
        job = resolve(project, request)
        if job.request.help:
            print(flags.usage(project, job.config), flush=True)
            raise _Exit(0)
    return job


def _carry_out(job: Job, program: Sequence[str]) -> None:
    # absl writes a flag that was given several times as several lines.
    own_flags = [line for text in job.request.own_flags.values() for line in text.splitlines()]
    with _reported(program, own_flags), session(job.project):
        if job.device.type == "cpu" and job.config.train.keep_freed_memory:
            keep_freed_memory()
        if job.request.mode not in ("train", "sweep"):  # Those tell their workdirs' logs too.
            job.announce()
        with carrying_out(job):
            pkgutil.resolve_name(f"{modes.__name__}.{modes.MODES[job.request.mode].function}")(job)
        sys.stdout.flush()


@contextlib.contextmanager
def _reported(program: Sequence[str] = (), own_flags: Iterable[str] = ()) -> Iterator[None]:
    """Turns a failure into a message and an exit. That keeps its traceback, for --pdb_post_mortem."""
    try:
        yield
    except Interrupted as error:
        resuming_flags = [*error.flags, *own_flags] if error.flags else []
        _complain(f"{error} {_how_to_go_on(resuming_flags, program)}")
        raise _Exit(error.exit_code).with_traceback(error.__traceback__) from None
    except RunError as error:
        _complain(f"Error: {error}")
        raise _Exit(error.exit_code).with_traceback(error.__traceback__) from None
    except KeyboardInterrupt:
        _complain("Interrupted.")
        raise _Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        _discard(sys.stdout)  # Whoever read the output has had enough, as `| head` does.
        raise _Exit(128 + signal.SIGPIPE) from None


def _is_one_of_several() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def _how_to_go_on(own_flags: Sequence[str], program: Sequence[str]) -> str:
    if not own_flags:
        return "To go on, run the same command again."
    if not program or _is_one_of_several():
        return f"Go on with {shlex.join(own_flags)}"
    return f"Go on with: {shlex.join([*program, *own_flags])}"


def _complain(message: str) -> None:
    place = f"[rank {os.environ.get('RANK')}] " if _is_one_of_several() else ""
    try:
        print(place + message, file=sys.stderr, flush=True)
    except OSError:  # The terminal has been closed.
        _discard(sys.stdout)
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes the streams as it exits, and would change the exit code if that failed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run_tool(
    action: Callable[..., None], arguments: Sequence[str], usage: str, options: Mapping[str, tuple[str, str]]
) -> int:
    """Calls `action(paths, **flags)`, and returns the exit code.

    Args:
        options: Each string flag's default and help text.
    """
    values = absl.flags.FlagValues()
    for name, (default, text) in options.items():
        absl.flags.DEFINE_string(name, default, text, flag_values=values)
    absl.flags.DEFINE_bool("help", False, "Shows this text.", flag_values=values, short_name="h")
    try:
        paths = [user_path(path) for path in values(["tool", *arguments])[1:]]
        if values.help or not paths:
            print(usage)
            for name, (default, text) in options.items():
                print(f"  --{name}={default}  {text}")
            return 0 if values.help else UserError.exit_code
        with explained():
            action(paths, **{name: values[name].value for name in options})
    except (RunError, absl.flags.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", UserError.exit_code)
    return 0
