"""Parses gin files into gin's own table of bindings.

gin's `skip_unknown` would pass a misspelt `Taks.source` as readily as another program's binding,
so this walks the statements itself, and remembers where each came from.
"""

import dataclasses
import io
import os
import sys
import tokenize
from collections.abc import Sequence
from typing import Any

import gin
import tensorflow as tf
from gin import config_parser

from tasks.bridge import gin_private
from tasks.config import names
from tasks.errors import TaskcacheError, nearest, suggestion

# The folder that holds `configs/`, in a checkout and in site-packages.
PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_TRAINERS = ("t5x", "flaxformer")


@dataclasses.dataclass(frozen=True)
class Binding:
    """One statement. `selector` is a full name, or as written if nothing here has that name."""

    scope: str
    selector: str
    parameter: str
    value: Any
    place: str
    is_known: bool = True


class Parser(config_parser.ParserDelegate):
    """Collects `bindings`, also those that later ones replace and those of other programs."""

    def __init__(self, search_paths: Sequence[str], modules: Sequence[str]) -> None:
        self.bindings: list[Binding] = []
        self._search_paths = [*gin_private.search_paths(), *search_paths]
        self._modules = list(modules)
        self._open_files: list[str] = []
        self._contexts: list[Any] = []
        self._unknown_heads: set[str] = set()
        self._missing_imports: list[tuple[config_parser.ImportStatement, str]] = []

    def parse_file(self, name: str) -> None:
        """Looks in the working folder, the search paths, beside the includer, and in ours."""
        roots = [*self._search_paths, *map(os.path.dirname, self._open_files[-1:]), PACKAGE_ROOT]
        paths = [os.path.join(root, os.path.expanduser(name)) for root in roots]
        path = next(
            (path for path in paths if tf.io.gfile.exists(path) and not tf.io.gfile.isdir(path)),
            None,
        )
        path = path or _in_package(name)
        if path is None:
            raise TaskcacheError(
                f"Cannot find the gin file '{name}' in {[root or '.' for root in roots]}."
            )
        if os.path.abspath(path) in map(os.path.abspath, self._open_files):
            raise TaskcacheError(
                f"The gin file {path} includes itself: {' -> '.join([*self._open_files, path])}."
            )
        with tf.io.gfile.GFile(path, "rb") as file:
            content = file.read()
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise TaskcacheError(f"The gin file {path} is not UTF-8: {error}") from None
        self._open_files.append(path)
        self.parse(text, path)
        self._open_files.pop()

    def parse(self, text: str, origin: str) -> None:
        """Parses gin statements. `origin` names them in errors."""
        with gin_private.file_context() as context:
            self._contexts.append(context)
            parser = None
            while True:
                try:
                    parser = parser or config_parser.ConfigParser(
                        io.StringIO(text, newline=None), self
                    )
                    statement = parser.parse_statement()
                except SyntaxError as error:
                    raise _syntax_error(origin, text, error.lineno, error.msg) from None
                except tokenize.TokenError as error:
                    raise _syntax_error(
                        origin, text, error.args[1][0], "A bracket or quote is not closed."
                    ) from None
                except (KeyError, ValueError, TypeError) as error:
                    raise _syntax_error(
                        origin, text, parser and parser.current_token.start[0], error.args[0]
                    ) from None
                if statement is None:
                    break
                self._run(statement, f"{origin}, line {statement.location.line_num}")
            gin_private.record_imports(self._contexts.pop())

    def finish(self) -> None:
        """Raises for an import that failed, unless it was for bindings of another program."""
        for statement, place in self._missing_imports:
            if (
                statement.bound_name() not in self._unknown_heads
                and statement.module.split(".")[0] not in _TRAINERS
            ):
                raise TaskcacheError(f"{place}: there is no module '{statement.module}' to import.")

    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
        scope, _, selector = scoped_selector.rpartition("/")
        configurable = self._find(selector)
        if configurable is None:
            return gin_private.UnknownReference(scoped_selector, evaluate)
        if gin_private.is_dynamic(self._contexts[-1]):
            return gin_private.Reference(scoped_selector, evaluate)
        return gin_private.Reference(f"{scope}/{configurable.selector}".lstrip("/"), evaluate)

    def macro(self, name: str) -> Any:
        return names.dtype(name) or gin.config.ParserDelegate().macro(name)

    def _find(self, selector: str) -> gin_private.Configurable | None:
        context = self._contexts[-1]
        try:
            found = context.get_configurable(selector)
        except (NameError, AttributeError):
            found = None
        if found is None and not gin_private.is_dynamic(context):
            found = names.register_on_demand(selector, self._modules)
        if found is None:
            self._unknown_heads.add(selector.split(".")[0])
        return found

    def _run(self, statement: Any, place: str) -> None:
        if isinstance(statement, config_parser.IncludeStatement):
            self.parse_file(statement.filename)
        elif isinstance(statement, config_parser.ImportStatement):
            self._import(statement, place)
        elif isinstance(statement, config_parser.BindingStatement):
            try:
                self._bind(statement, place)
            except KeyError as error:  # An ambiguous name.
                raise TaskcacheError(f"{place}: {error.args[0]}") from None

    def _import(self, statement: config_parser.ImportStatement, place: str) -> None:
        try:
            self._contexts[-1].process_import(statement)
        except ModuleNotFoundError as error:
            if not f"{statement.module}.".startswith(f"{error.name}."):
                raise
            self._missing_imports.append((statement, place))
        except SyntaxError as error:
            if not statement.module.startswith("__gin__"):
                raise
            raise TaskcacheError(f"{place}: {error.msg}") from None
        else:
            self._modules.append(statement.module)

    def _bind(self, statement: config_parser.BindingStatement, place: str) -> None:
        scope, selector, parameter, value, _ = statement
        if not parameter:
            scope, selector, parameter = (
                f"{scope}/{selector}".lstrip("/"),
                gin_private.MACRO,
                "value",
            )
            configurable = gin_private.by_selector(selector)
        elif (configurable := self._find(selector)) is None:
            _refuse_near_miss(selector, parameter, place)
            self.bindings.append(Binding(scope, selector, parameter, value, place, is_known=False))
            return
        if not gin_private.accepts(configurable, parameter):
            hint = suggestion(parameter, gin_private.parameters(configurable))
            raise TaskcacheError(
                f"{place}: {configurable.name} has no parameter '{parameter}'.{hint}"
            )
        gin_private.bindings().setdefault((scope, configurable.selector), {})[parameter] = value
        self.bindings.append(Binding(scope, configurable.selector, parameter, value, place))


def _refuse_near_miss(selector: str, parameter: str, place: str) -> None:
    """An unknown name is another program's, unless it looks like a slip for one that is known."""
    module, _, name = selector.rpartition(".")
    if module and not names.is_ours(selector) and module.split(".")[0] not in ("rates", "seqio"):
        return
    takers = [
        known
        for known in map(gin_private.by_selector, gin_private.selectors())
        if parameter in gin_private.parameters(known)
    ]
    match = nearest(name, (known.name for known in takers), cutoff=0.7) or nearest(
        name, names.known(), cutoff=0.85
    )
    if match or module:
        hint = f" Did you mean '{match}'?" if match and match != name else ""
        if match == name and not module:
            hint = " With dynamic registration, import its module and write the full name."
        raise TaskcacheError(f"{place}: nothing configurable is named '{selector}'.{hint}")


def _in_package(name: str) -> str | None:
    """gin also finds `package/folder/x.gin` inside an installed package."""
    return next(
        (path for root in sys.path if os.path.isfile(path := os.path.join(root, name))), None
    )


def _syntax_error(origin: str, text: str, line: int | None, message: str) -> TaskcacheError:
    lines = text.splitlines() or [""]
    if "malformed node" in str(message):
        message = (
            "This is not a value. Put text in quotes, @ before a reference, and % before a macro."
        )
    line = min(line or 1, len(lines))
    return TaskcacheError(f"{origin}, line {line}: {message}\n    {lines[line - 1].strip()}")
