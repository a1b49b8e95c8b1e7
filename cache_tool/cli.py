"""Parses the command line, runs a command, and turns errors into messages and exit codes."""

import difflib
import importlib
import sys
import traceback
from collections.abc import Sequence

from absl import flags

from cache_tool import flags as tool_flags
from cache_tool import startup


def main(arguments: Sequence[str], *, owns_process: bool = False) -> int:
    """Runs the tool on the arguments after the program's name, and returns its exit code.

    Only with `owns_process` does it hide the GPUs, and tune the allocator and the logs.
    """
    values = tool_flags.define()
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        print(tool_flags.usage(values))
        return 0
    try:
        _, *rest = values(["cache_tool", *arguments], known_only=True)
    except flags.Error as error:
        return _fail(str(error), 2)
    command = next((word for word in rest if word in tool_flags.COMMANDS), "build")
    rest = [word for word in rest if word != command]
    # Other flags may be absl's, or defined by a module that is not imported yet.
    if not (values.module_import or values.gin_file) and (problem := _parse_others(rest, values)):
        return _fail(problem, 2)
    if hiding := startup.hiding_file():
        return _fail(
            f"{hiding} hides the `tasks` package. Rename it, as to my_tasks.py, and import that"
            " name."
        )
    try:
        if owns_process:
            startup.take_over_process()
        return _run(command, values, rest, list(arguments))
    except KeyboardInterrupt:
        return _fail(
            "Interrupted. Run the same command again to go on from the finished work.", 130
        )


def _run(command: str, values: flags.FlagValues, rest: list[str], arguments: list[str]) -> int:
    from cache_tool import session
    from cache_tool.building.failures import UserCodeError
    from tasks import TaskcacheError

    try:
        with session.loaded(values, arguments) as setup:
            if problem := _parse_others(rest, values):
                return _fail(problem, 2)
            importlib.import_module(f"cache_tool.commands.{command}").run(values, setup)
    except TaskcacheError as error:
        return _fail(str(error))
    except UserCodeError as error:
        traceback.print_exception(error.__cause__)
        return _fail(str(error))
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _parse_others(words: list[str], values: flags.FlagValues) -> str | None:
    """Gives absl's global flags the arguments that are not ours.

    Returns what is wrong, if anything.
    """
    try:
        _, *unknown = flags.FLAGS(["cache_tool", *words], known_only=True)
    except flags.Error as error:
        return str(error)
    if not unknown:
        return None
    word = unknown[0].partition("=")[0]
    if word.startswith("-"):
        kind, known = "flag", [f"--{name}" for name in values]
    else:
        kind, known = "command", list(tool_flags.COMMANDS)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Unknown {kind} '{word}'. " + (
        f"Did you mean '{close[0]}'?" if close else "See --help."
    )


def _fail(message: str, status: int = 1) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status
