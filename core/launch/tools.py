"""The command line of a small tool that works on runs, such as `core.report`."""

import sys
from collections.abc import Callable, Mapping, Sequence

from absl import flags

from core.errors import RunError, UserError
from core.launch.session import explained
from core.paths import user_path


def run_tool(
    action: Callable[..., None], arguments: Sequence[str], usage: str, options: Mapping[str, tuple[str, str]]
) -> int:
    """Calls `action(paths, **flags)`, and returns the exit code.

    Args:
        options: Each string flag's default and help text.
    """
    values = flags.FlagValues()
    for name, (default, text) in options.items():
        flags.DEFINE_string(name, default, text, flag_values=values)
    flags.DEFINE_bool("help", False, "Shows this text.", flag_values=values, short_name="h")
    try:
        paths = [user_path(path) for path in values(["tool", *arguments])[1:]]
        if values.help or not paths:
            print(usage)
            for name, (default, text) in options.items():
                print(f"  --{name}={default}  {text}")
            return 0 if values.help else UserError.exit_code
        with explained():
            action(paths, **{name: values[name].value for name in options})
    except (RunError, flags.Error) as error:
        print(f"Error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", UserError.exit_code)
    return 0
