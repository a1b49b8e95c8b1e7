"""Spells the `python -m cache_tool` command that an error tells the user to run."""

import os
import shlex
from collections.abc import Iterable, Sequence

from tasks.bridge.descriptions import TaskDescription
from tasks.sources import remote_files

# The flags that would repeat what `tasks.load` has done in this process.
_load_flags: list[str] = []


def remember(flag: str, values: Iterable[str]) -> None:
    """Records arguments of `tasks.load`. One given again moves to the end, where it wins."""
    for value in values:
        argument = f"--{flag}={value}"
        if argument in _load_flags:
            _load_flags.remove(argument)
        _load_flags.append(argument)


def loaded(flag: str) -> list[str]:
    """The values of one of those flags."""
    start = f"--{flag}="
    return [each.removeprefix(start) for each in _load_flags if each.startswith(start)]


def forget(prefix: str = "") -> None:
    """Drops the flags whose names start with `prefix`."""
    _load_flags[:] = [flag for flag in _load_flags if not flag.startswith("--" + prefix)]


def cache_command(
    tasks: Sequence[TaskDescription],
    cache_dir: str | None,
    *flags: str,
    defined_in: str | None = None,
) -> str:
    """The command that caches `tasks`, quoted for a shell.

    Args:
        tasks: the tasks to name.
        cache_dir: the folder to write to; None for the default.
        flags: more flags, as written.
        defined_in: a module that defines the tasks, for those that do not know their own.
    """
    words = ["python", "-m", "cache_tool", "--tasks=" + ",".join(task.name for task in tasks)]
    imported = loaded("module_import")
    imported += [os.path.basename(path).removesuffix(".py") for path in imported]
    likely = None if imported else defined_in
    modules = dict.fromkeys(task.defined_in if task.knows_its_module else likely for task in tasks)
    words += [
        f"--module_import={module}" for module in modules if module and module not in imported
    ]
    words += _load_flags
    if cache_dir:
        words.append(f"--output_cache_dir={cache_dir}")
    return shlex.join(map(remote_files.masked, [*words, *flags]))
