"""Hashes a step, source or vocabulary by all that decides what it does.

The user's code counts by its syntax, with the helpers, values and gin bindings that it reaches.
Libraries count by name alone, so that upgrading one leaves caches valid.
"""

import dataclasses
import enum
import functools
import inspect
import os
import types
from collections.abc import Mapping
from typing import Any

import gin
import seqio
from absl import flags

from tasks.bridge import gin_private, seqio_private
from tasks.core.definition import Definition
from tasks.core.stable_names import package_and_name
from tasks.staleness import plain_values, step_state, syntax
from tasks.staleness.own_code import OwnCode
from tasks.staleness.plain_values import short_hash
from tasks.vocabularies import markers
from tasks.vocabularies.named import NamedVocabulary

CODE = "the code of "  # Starts the label of a part that is not a value.

_SCALARS = (type(None), bool, int, float, complex, bytes, range, slice, type(Ellipsis))
# Arguments of our sources that say where files are. The files themselves are hashed apart.
_LOCATIONS = ("files", "folder", "file_list", "data_dir")
_HEAP_TYPE = 1 << 9  # Of `type.__flags__`: the class was made by Python code.


class Digester:
    """Walks one object.

    Attributes:
        parts: a short hash of each named value and function met, the innermost first.
        reach: the mutable things met.
        attributes: the names of all that the user's code takes of any object.
    """

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.reach = step_state.Reach()
        self.attributes: set[str] = set()
        self.own = OwnCode()
        self._names: set[str] = set()
        self._folders = {""}
        self._seen: dict[tuple[int, str], tuple[Any, str]] = {}

    @property
    def paths(self) -> set[str]:
        """The strings met that may name files, alone and within each folder met."""
        named = {name for name in self._names if "\0" not in name and os.path.isdir(name)}
        folders = self._folders | named
        return self._names | {
            os.path.join(folder, name.lstrip("/")) for folder in folders for name in self._names
        }

    def digest(self, value: Any) -> str | None:
        """The hash."""
        return short_hash(self._of(value))

    def _of(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}={self._of(value.value)}"
        if isinstance(value, _SCALARS):
            return repr(value)
        if isinstance(value, str | os.PathLike):
            return ascii(self._path(os.fspath(value)))
        key = id(value), gin.current_scope_str()
        if key not in self._seen:
            self._seen[key] = value, "cycle"
            parts = self._parts(value)
            # A wrapper that changes nothing gives the hash of what it wraps.
            digest = parts if isinstance(parts, _Hash) else _Hash(short_hash(ascii(parts)))
            self._seen[key] = value, digest
        return self._seen[key][1]

    def _named(self, values: Mapping[str, Any]) -> Any:
        """Values that the code knows by these names."""
        digests = []
        for name, value in sorted(values.items()):
            if isinstance(value, step_state.CONTAINERS):
                self.reach.named_containers.append((name, value))
            digests.append((name, self._noted(name, self._of(value))))
        return digests

    def _noted(self, label: str, text: str) -> str:
        self.parts[label] = short_hash(self.parts.get(label, "") + text)[:8]
        return text

    def _path(self, text: str) -> str:
        if len(text) < 1024 and ("." in text or os.sep in text):
            self._names.add(text)
        if not self.own.folder:
            return text
        # Paths built from `__file__` change when the project moves.
        return f"{text}{os.sep}".removeprefix(self.own.folder + os.sep).removesuffix(os.sep)

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return self._container(value)
        if isinstance(value, functools.partial):
            return self._partial(value)
        if isinstance(value, types.MethodType):
            return self._of(value.__func__), self._of(value.__self__)
        if isinstance(value, types.BuiltinMethodType) and not inspect.ismodule(value.__self__):
            return value.__name__, self._of(value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return self._of(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self._of(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, types.FunctionType):
            # `functools.wraps` copies `__module__`; the globals tell whose code this is.
            module = value.__globals__.get("__name__", "")
            is_own = self.own.holds(module)
            return self._own_function(value) if is_own else self._library_function(value, module)
        if isinstance(value, type):
            return self._class(value)
        if inspect.ismodule(value):
            return self._module(value)
        if isinstance(value, gin_private.Reference):
            with gin.config_scope(value.scopes or gin.current_scope()):
                if value.configurable.selector == gin_private.CONSTANT:
                    return self._of(value.scoped_configurable_fn())
                wrapped = self._of(value.configurable.wrapped)
                return value.evaluate, wrapped, self._bindings(value.configurable)
        return self._instance(value)

    def _container(self, container: Any) -> Any:
        if container is os.environ:
            return "environ"  # A build observes which variables are read.
        if isinstance(container, step_state.CONTAINERS):
            self.reach.containers.append(container)
        items = self._items(step_state.contents_of(container))
        factory = self._of(getattr(container, "default_factory", None))
        return items, factory, self._object(container) if self._is_own(type(container)) else None

    def _items(self, container: Any) -> Any:
        if isinstance(container, Mapping):
            return [(self._of(key), self._of(item)) for key, item in container.items()]
        items = [self._of(item) for item in container]
        return sorted(items) if isinstance(container, set | frozenset) else items

    def _partial(self, partial: Any) -> Any:
        return self._of(partial.func), self._of(partial.args), self._named(partial.keywords)

    def _instance(self, value: Any) -> Any:
        if isinstance(value, step_state.CONTAINERS):  # A deque.
            return self._container(value)
        if isinstance(value, functools.singledispatchmethod):
            return self._of(value.dispatcher)
        if isinstance(value, functools.partialmethod):
            return self._partial(value)
        if isinstance(value, NamedVocabulary):
            return self._library_instance(value), markers.matches_special_tokens(value)
        if hasattr(type(value), "cache_clear") and hasattr(value, "__wrapped__"):
            self.reach.clear_caches.append(value.cache_clear)
        has_own_rule = isinstance(
            value, Definition | seqio.DataSource | seqio.SentencePieceVocabulary
        )
        if self._is_own(type(value)) and not has_own_rule:
            return self._object(value)
        return self._library_instance(value)

    def _library_instance(self, value: Any) -> Any:
        if (content := plain_values.content_of(value, self._of)) is not None:
            return content
        kind = self._of(type(value))
        if isinstance(value, Definition):
            parameters = inspect.signature(type(value).__init__).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            changed = {
                name: argument
                for name, argument in sorted(value.settings.items())
                if name not in _LOCATIONS
                and self._of(argument) != self._of(defaults.get(name, ...))
            }
            with gin.config_scope(getattr(value, "gin_scope", None) or gin.current_scope()):
                return kind, self._named(changed)
        if isinstance(value, seqio.DataSource):
            return kind, self._source_attributes(value)
        # `tf.function` and `functools.cache`.
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            return self._of(value.__wrapped__)
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return kind, [self._of(getattr(value, field.name, None)) for field in fields]
        if self._is_own(type(value)) or isinstance(value, seqio.Vocabulary | types.SimpleNamespace):
            return self._object(value)
        if isinstance(value, flags.FlagHolder):
            return self._of(value.value if flags.FLAGS.is_parsed() else value.default)
        return kind

    def _source_attributes(self, source: seqio.DataSource) -> Any:
        self.reach.instances += [source] if self._is_own(type(source)) else []
        return self._named(seqio_private.source_settings(source, step_state.variables_of(source)))

    def _object(self, value: Any) -> Any:
        """An object counts by its class and its whole state."""
        self.reach.instances.append(value)
        attributes = {
            name: attribute
            for name, attribute in step_state.variables_of(value).items()
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
            if not _is_a_mark(name)
        }
        return self._of(type(value)), self._named(attributes)

    def _library_function(self, function: types.FunctionType, module: str) -> Any:
        cells = {
            name: step_state.variables_of(cell, name).get(name)
            for name, cell in _cells(function).items()
        }
        wrapped = getattr(function, "__wrapped__", None)
        if wrapped is None:
            # seqio's sources keep their arguments in closures.
            closure = self._of(cells) if module.startswith("seqio.") else None
            return *package_and_name(function, module), closure
        configurable = gin_private.by_object(function)
        is_configured = configurable and function is configurable.wrapper
        bindings = self._bindings(configurable) if configurable and is_configured else None
        with gin.config_scope(getattr(function, "gin_scope", None) or gin.current_scope()):
            extras = bindings, cells.get("num_seeds"), self._function_attributes(function)
            return [self._of(wrapped), *filter(None, extras)] if any(extras) else self._of(wrapped)

    def _function_attributes(self, function: types.FunctionType) -> Any:
        """The user's own, and the `registry` of a `singledispatch` function."""
        self.reach.namespaces.append((function, ""))
        attributes = step_state.variables_of(function)
        kept = attributes.keys() - {"_clear_cache", "gin_scope"}
        return self._named({name: attributes[name] for name in kept if not _is_a_mark(name)})

    def _own_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        source = syntax.of_code(code, function.__globals__) or syntax.of_bytecode(code)
        self._note_strings(source, code.co_filename)
        self.attributes.update(source.attributes)
        self.reach.assigned |= source.assigned | source.assigned_attributes
        self.reach.mutated |= source.mutated | source.mutated_attributes
        self.reach.namespaces.append((function.__globals__, ""))
        scope = step_state.variables_of(function.__globals__)
        for name, cell in _cells(function).items():
            self.reach.namespaces.append((cell, name))
            scope[name] = step_state.variables_of(cell, name).get(name)
        names = set(source.names)
        if "globals" in names:  # It may call any function of its module.
            names.update(name for name in scope if inspect.isfunction(scope[name]))
        imported = self.own.imported(source.imports, function.__globals__.get("__package__"))
        parameters = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        return (
            self._noted(CODE + code.co_name, source.text),
            self._reached({name: scope[name] for name in names if name in scope}, source),
            [self._noted(CODE + name, module.text) for name, module in imported.items()],
            self._named(defaults | (function.__kwdefaults__ or {})),
            self._function_attributes(function),
        )

    def _note_strings(self, source: syntax.Syntax, file: str) -> None:
        self._folders.add(os.path.dirname(file))
        for end, text in enumerate(source.strings, 1):
            if len(text) < 1024 and "." in text:
                # It may be the last part of a path, as in `join(folder, "lists", "stop.txt")`.
                starts = range(max(end - 3, 0), end)
                self._names.update("/".join(source.strings[start:end]) for start in starts)

    def _reached(
        self, values: Mapping[str, Any], source: syntax.Syntax, within: tuple[Any, ...] = ()
    ) -> Any:
        """Of a module that is never used as a value, only the attributes that the code names."""
        whole, partly = {}, []
        spelled = [*source.attributes, *source.strings]
        for name, value in sorted(values.items()):
            is_own_module = inspect.ismodule(value) and self.own.holds(value.__name__)
            if isinstance(value, flags.FlagValues):
                whole[name] = [value[flag].value for flag in spelled if flag in value]
            elif not is_own_module or name in source.used_whole:
                whole[name] = value
            elif value not in within:
                members = self._members(value)
                named = {each: members[each] for each in source.attributes if each in members}
                partly.append((name, self._reached(named, source, (*within, value))))
        return self._named(whole), partly

    def _module(self, module: types.ModuleType) -> Any:
        if not self.own.holds(module.__name__):
            return module.__name__.partition(".")[0]
        # Which submodules a package has as attributes depends on what else was imported.
        members = {
            name: member
            for name, member in self._members(module).items()
            if not name.startswith("__")
            and not (inspect.ismodule(member) and member.__name__ == f"{module.__name__}.{name}")
        }
        return self._named(members)

    def _members(self, module: types.ModuleType) -> dict[str, Any]:
        self.reach.namespaces.append((vars(module), ""))
        return step_state.variables_of(vars(module))

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind):
            return package_and_name(kind, kind.__module__)
        self.reach.namespaces.append((kind, ""))
        members = {
            name: member
            for name, member in step_state.variables_of(kind).items()
            if not name.startswith(("__", "_abc_", "_tf_")) or _is_written_method(member)
        }
        configurable = gin_private.by_object(kind)
        bindings = self._bindings(configurable) if configurable else None
        return self._of(kind.__bases__), self._named(members), bindings

    def _is_own(self, kind: type) -> bool:
        is_from_exec = kind.__module__ == "builtins" and bool(kind.__flags__ & _HEAP_TYPE)
        return is_from_exec or self.own.holds(kind.__module__)

    def _bindings(self, configurable: gin_private.Configurable) -> Any:
        return self._named(gin.get_bindings(configurable.wrapped, resolve_references=False))


class _Hash(str):
    """The finished hash of an object."""


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_a_mark(attribute: str) -> bool:
    """Whether Python or TensorFlow leaves such attributes on what it wraps or traces."""
    return attribute.endswith("__") or attribute.startswith("_tf_")


def _is_written_method(member: Any) -> bool:
    """False for the methods that `dataclass` and the like generate, which Python may change."""
    code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
    if code is None or code.co_name in ("__annotate__", "_replace"):
        return False
    return "__create_fn__" not in code.co_qualname and not code.co_filename.startswith("<attrs")
