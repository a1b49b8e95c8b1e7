"""Hashes a step, source or vocabulary by all that decides what it does.

The user's code counts by its syntax, with the helpers, constants and gin bindings that it
reaches. Libraries count by name alone, so that upgrading one leaves caches valid.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import gin
import numpy as np
import seqio
import tensorflow as tf
from absl import flags

from tasks.bridge import gin_private, seqio_private
from tasks.core.definition import Definition
from tasks.core.stable_names import package_and_name
from tasks.staleness import syntax
from tasks.vocabularies import markers
from tasks.vocabularies.named import NamedVocabulary, hash_of

_LIBRARIES = sys.stdlib_module_names | {
    "tasks",
    "seqio",
    "tensorflow",
    "tensorflow_text",
    "numpy",
    "gin",
    "absl",
}
_SCALARS = (type(None), bool, int, float, complex, bytes, range, slice, type(Ellipsis))
# Libraries whose objects are plain values.
# Others' may hold counters and caches, which would never compare equal.
_PICKLES_ITS_VALUE = {
    "argparse",
    "array",
    "collections",
    "datetime",
    "decimal",
    "fractions",
    "operator",
    "string",
}
_PICKLES_ITS_VALUE |= {"ml_collections", "sentencepiece", "tokenizers"}
# Arguments of our sources that say where files are. The files themselves are hashed apart.
_LOCATIONS = ("files", "folder", "file_list", "data_dir")


class Digester:
    """Walks one object."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._folders = {""}
        self._complete = True
        self._seen: dict[tuple[int, str], tuple[Any, str]] = {}
        self._own_package: str | None = None
        self._project: str | None = None
        # Apart from the hash, so that release 0.1.0's hashes hold whichever way the user chooses.
        self.matches_special_tokens = False

    @property
    def paths(self) -> set[str]:
        """The strings met that may name files, alone and within each folder met."""
        folders = self._folders | {
            name for name in self._names if "\0" not in name and os.path.isdir(name)
        }
        return self._names | {
            os.path.join(folder, name.lstrip("/")) for folder in folders for name in self._names
        }

    def digest(self, value: Any) -> str | None:
        """A hash, or None if some of the user's code has no source to read."""
        text = self._of(value)
        return _hash(text) if self._complete else None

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
            self._seen[key] = (
                value,
                parts if isinstance(parts, _Hash) else _Hash(_hash(ascii(parts))),
            )
        return self._seen[key][1]

    def _path(self, text: str) -> str:
        if len(text) < 1024 and ("." in text or os.sep in text):
            self._names.add(text)
        # Paths built from `__file__` change when the project moves.
        return (
            f"{text}{os.sep}".removeprefix(self._project + os.sep).removesuffix(os.sep)
            if self._project
            else text
        )

    def _parts(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [(self._of(key), self._of(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self._of(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(self._of(item) for item in value)
        if isinstance(value, functools.partial):
            keywords = dict(sorted(value.keywords.items()))
            return self._of(value.func), self._of(value.args), self._of(keywords)
        if isinstance(value, types.MethodType):
            return self._of(value.__func__), self._of(value.__self__)
        if isinstance(value, types.BuiltinMethodType) and not inspect.ismodule(value.__self__):
            return value.__name__, self._of(value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return self._of(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self._of(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if inspect.ismodule(value):
            return value.__name__.partition(".")[0]
        if isinstance(value, gin_private.Reference):
            with gin.config_scope(value.scopes or gin.current_scope()):
                if value.configurable.selector == gin_private.CONSTANT:
                    return self._of(value.scoped_configurable_fn())
                return (
                    value.evaluate,
                    self._of(value.configurable.wrapped),
                    self._bindings(value.configurable),
                )
        return self._instance(value)

    def _instance(self, value: Any) -> Any:
        if isinstance(value, re.Pattern):
            return ascii(value.pattern), int(value.flags)
        if isinstance(value, tf.DType):
            return value.name
        if isinstance(
            value, np.ndarray | np.generic | tf.Variable | tf.Tensor
        ) and not tf.is_symbolic_tensor(value):
            array = np.asarray(value)
            return (
                array.shape,
                array.dtype.str,
                _hash(repr(array.tolist()) if array.dtype == object else array.tobytes()),
            )
        if isinstance(value, tf.lookup.StaticHashTable):
            return sorted(zip(*(part.numpy().tolist() for part in value.export()), strict=True))
        if isinstance(value, tf.RaggedTensor):
            return self._of(value.to_list())
        kind, package = self._of(type(value)), type(value).__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_csv"):
            return kind, _hash(value.to_csv())
        if package in _PICKLES_ITS_VALUE:
            with contextlib.suppress(TypeError):
                _, *state = value.__reduce_ex__(2)
                return kind, self._of(
                    [list(part) if isinstance(part, Iterator) else part for part in state]
                )
        if isinstance(value, NamedVocabulary):
            self.matches_special_tokens |= markers.matches_special_tokens(value)
            return kind, value.content_hash
        if isinstance(value, seqio.SentencePieceVocabulary):
            return kind, hash_of(value.sp_model), seqio_private.uses_fast_tokenizer(value)
        if isinstance(value, Definition):
            defaults = {
                name: p.default
                for name, p in inspect.signature(type(value).__init__).parameters.items()
            }
            changed = {
                name: argument
                for name, argument in sorted(value.settings.items())
                if name not in _LOCATIONS
                and self._of(argument) != self._of(defaults.get(name, ...))
            }
            with gin.config_scope(getattr(value, "gin_scope", None) or gin.current_scope()):
                return kind, self._of(changed)
        if isinstance(value, seqio.DataSource):
            return kind, self._of(seqio_private.source_settings(value))
        if (
            inspect.getattr_static(value, "__wrapped__", None) is not None
        ):  # `tf.function` and `functools.cache`.
            return self._of(value.__wrapped__)
        if dataclasses.is_dataclass(value):
            return kind, [
                self._of(getattr(value, field.name, None)) for field in dataclasses.fields(value)
            ]
        if self._is_own(type(value).__module__) or isinstance(
            value, seqio.Vocabulary | types.SimpleNamespace
        ):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            cached = {
                name
                for name, item in vars(type(value)).items()
                if isinstance(item, functools.cached_property)
            }
            attributes = {**slots, **getattr(value, "__dict__", {})}
            return kind, self._of(
                {name: attributes[name] for name in sorted(attributes.keys() - cached)}
            )
        if isinstance(value, flags.FlagHolder):
            return self._of(value.value if flags.FLAGS.is_parsed() else value.default)
        return kind

    def _function(self, function: types.FunctionType) -> Any:
        # `functools.wraps` copies `__module__`; the globals tell whose code this is.
        module = function.__globals__.get("__name__", "")
        contents = map(_content, function.__closure__ or ())
        cells = dict(zip(function.__code__.co_freevars, contents, strict=True))
        configurable = gin_private.by_object(function)
        bindings = (
            self._bindings(configurable)
            if configurable and function is configurable.wrapper
            else None
        )
        if not self._is_own(module):
            wrapped = getattr(function, "__wrapped__", None)
            if wrapped is not None:
                with gin.config_scope(getattr(function, "gin_scope", None) or gin.current_scope()):
                    extras = [part for part in (bindings, cells.get("num_seeds")) if part]
                    return [self._of(wrapped), *extras] if extras else self._of(wrapped)
            # seqio's sources keep their arguments in closures.
            closure = self._of(cells) if module.startswith("seqio.") else None
            return *package_and_name(function, module), closure
        source = syntax.of_code(function.__code__, function.__globals__)
        if source is None:
            self._complete = False
            return None
        self._folders.add(os.path.dirname(function.__code__.co_filename))
        for end, text in enumerate(source.strings, 1):
            if len(text) < 1024 and "." in text:
                # It may be the last part of a path, as in `join(folder, "lists", "stop.txt")`.
                self._names.update(
                    "/".join(source.strings[start:end]) for start in range(max(end - 3, 0), end)
                )
        scope = {**function.__globals__, **cells}
        reached = []
        for marked in source.names:
            name = marked.lstrip(".")
            if name in scope and not (
                marked != name and isinstance(scope[name], list | dict | set | collections.deque)
            ):
                reached.append((name, self._reached(scope[name], source.attributes, set())))
        imported = [
            self._imported(name, function.__globals__.get("__package__")) for name in source.imports
        ]
        return (
            source.text,
            reached,
            imported,
            self._of(function.__defaults__),
            self._of(function.__kwdefaults__),
        )

    def _reached(self, value: Any, attributes: tuple[str, ...], visited: set[str]) -> Any:
        """A global; for a module of the user's, those of its attributes that the code names."""
        if isinstance(value, flags.FlagValues):
            return [self._of(value[name].value) for name in attributes if name in value]
        if (
            not inspect.ismodule(value)
            or not self._is_own(value.__name__)
            or value.__name__ in visited
        ):
            return self._of(value)
        members = vars(value)
        visited = visited | {value.__name__}
        return [
            (name, self._reached(members[name], attributes, visited))
            for name in attributes
            if name in members
        ]

    def _imported(self, name: str, package: str | None) -> str | None:
        """A module that a function imports when it runs. It counts whole, if it is the user's."""
        try:
            name = importlib.util.resolve_name(name, package)
            top = importlib.util.find_spec(name.partition(".")[0])
            if (
                top is None
                or top.name in _LIBRARIES
                or (_is_installed(top.origin) and top.name != self._own_package)
            ):
                return None
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        source = syntax.of_file(spec.origin) if spec and spec.origin else None
        return source.text if source else None

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind.__module__):
            return package_and_name(kind, kind.__module__)
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if not name.startswith(("__", "_abc_", "_tf_")) or _is_written_method(member)
        }
        configurable = gin_private.by_object(kind)
        return (
            self._of(kind.__bases__),
            self._of(members),
            self._bindings(configurable) if configurable else None,
        )

    def _bindings(self, configurable: gin_private.Configurable) -> str | None:
        bound = gin.get_bindings(configurable.wrapped, resolve_references=False)
        return self._of(dict(sorted(bound.items()))) if bound else None

    def _is_own(self, module: str) -> bool:
        """Whether a module is the user's: not installed,
        or of the same package as the first code met.
        """
        package = module.partition(".")[0]
        if package in _LIBRARIES:
            return False
        path = getattr(sys.modules.get(module), "__file__", None)
        if self._own_package is None:
            self._own_package = package
            if path:
                depth = module.count(".") + 1 + path.endswith("__init__.py")
                self._project = os.path.abspath(path).rsplit(os.sep, depth)[0] or None
        return package == self._own_package or not _is_installed(path)


class _Hash(str):
    """The finished hash of an object."""


def _is_written_method(member: Any) -> bool:
    """False for the methods that `dataclass` and the like generate, which have no source."""
    code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
    return (
        code is not None
        and code.co_filename != "<string>"
        and code.co_name not in ("__annotate__", "_replace")
    )


def _is_installed(path: str | None) -> bool:
    return path is not None and ("site-packages" in path or "dist-packages" in path)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:32]
