"""Loads definitions from Python modules and gin, as the tool's flags do."""

import importlib
import os
import sys
from collections.abc import Sequence

from tasks.bridge import gin_private
from tasks.config import reach
from tasks.config.applying import Definitions
from tasks.config.parsing import Binding, Parser
from tasks.errors import NeedsBuildError, TaskcacheError
from tasks.staleness import tool_command

Strings = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Statements of earlier loads: one that was replaced still makes what it referred to reachable.
_history: list[Binding] = []


def load(
    gin_files: Strings = (),
    gin_bindings: Strings = (),
    modules: Strings = (),
    gin_search_paths: Strings = (),
) -> None:
    """Imports modules, parses gin, and applies all of gin's bindings to the tasks and mixtures.

    With no arguments it applies the bindings that another program has already parsed. If it
    raises, gin's bindings are as they were.

    Args:
        gin_files: files to parse, in order.
        gin_bindings: statements to parse after the files.
        modules: names of modules, or paths of `.py` files, to import first.
        gin_search_paths: more folders in which to look for gin files.
    """
    files, bindings, imports, search_paths = map(
        _listed, (gin_files, gin_bindings, modules, gin_search_paths)
    )
    table = gin_private.bindings()
    if not table:  # Nothing was loaded, or `gin.clear_config` has dropped it.
        _history.clear()
        tool_command.forget("gin_")
    with gin_private.unlocked():
        parser = Parser(search_paths, [_import(module) for module in imports])
        before = {key: dict(bound) for key, bound in table.items()}
        try:
            for file in files:
                parser.parse_file(file)
            for number, binding in enumerate(bindings, 1):
                parser.parse(binding, f"gin binding {number}")
            parser.finish()
            history = [*_history, *parser.bindings]
            definitions = Definitions(history)
            reach.check(definitions.resolver, history, definitions.scopes)
            definitions.commit()
        except BaseException as error:
            table.clear()
            table.update(before)
            if isinstance(error, RecursionError):
                raise TaskcacheError("A gin macro or reference refers to itself.") from None
            raise
    _history.extend(parser.bindings)
    tool_command.remember("module_import", imports)
    tool_command.remember("gin_search_paths", search_paths)
    tool_command.remember("gin_file", files)
    tool_command.remember("gin_bindings", bindings)


def _listed(values: Strings) -> list[str]:
    return [
        os.fspath(value)
        for value in ([values] if isinstance(values, str | os.PathLike) else values or ())
        if value
    ]


def _import(module: str) -> str:
    name = module
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise TaskcacheError(f"There is no file {module} to import.")
        folder, name = os.path.split(os.path.abspath(module).removesuffix(".py"))
        if folder not in sys.path:
            sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(name)
    except NeedsBuildError as error:
        raise TaskcacheError(
            f"Importing {module} reads a cache that is not ready: {error.cause}",
            remedy="If it is a script, put its reading under `if __name__ == '__main__':`.",
        ) from None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise TaskcacheError(
            f"There is no module '{name}' in {os.getcwd()} or on Python's path."
        ) from None
    if name != module and not os.path.samefile(found.__file__ or os.devnull, module):
        raise TaskcacheError(
            f"{module} cannot be imported, because '{name}' is {found.__file__}. Rename it."
        )
    return name
