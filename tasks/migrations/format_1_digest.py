"""The hashes of release 0.1.0, which its caches and loader states hold.

They miss some changes that today's do not. None of them may ever change.
"""

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import gin
import seqio
from absl import flags

from tasks.bridge import gin_private, seqio_private
from tasks.core.stable_names import package_and_name
from tasks.staleness import step_state, syntax
from tasks.staleness.digest import Digester
from tasks.vocabularies import markers
from tasks.vocabularies.named import NamedVocabulary


class Format1Digester(Digester):
    """Walks one object, as that release did."""

    def __init__(self) -> None:
        super().__init__()
        self._has_all_source = True
        # Apart from the hash, since the release had no such choice.
        self.matches_special_tokens = False

    def digest(self, value: Any) -> str | None:
        """A hash, or None if some of the user's code has no source to read."""
        result = super().digest(value)
        return result if self._has_all_source else None

    def _named(self, values: Mapping[str, Any]) -> Any:
        return self._of(dict(sorted(values.items())))

    def _container(self, container: Any) -> Any:
        return self._items(container)

    def _instance(self, value: Any) -> Any:
        if isinstance(value, NamedVocabulary):
            self.matches_special_tokens |= markers.matches_special_tokens(value)
        return self._library_instance(value)

    def _source_attributes(self, source: seqio.DataSource) -> Any:
        return self._of(seqio_private.source_settings(source, vars(source)))

    def _object(self, value: Any) -> Any:
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        attributes = {
            name: attribute
            for name, attribute in {**slots, **getattr(value, "__dict__", {})}.items()
            if not isinstance(vars(type(value)).get(name), functools.cached_property)
        }
        return self._of(type(value)), self._named(attributes)

    def _function_attributes(self, function: types.FunctionType) -> Any:
        return None

    def _own_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        source = syntax.of_code(code, function.__globals__)
        if source is None:
            self._has_all_source = False
            return None
        self._note_strings(source, code.co_filename)
        scope = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            scope[name] = step_state.variables_of(cell, name).get(name)
        reached = []
        # Those that the code changes in place came first.
        for name in sorted(source.names, key=lambda name: (name not in source.mutated, name)):
            is_state = name in source.mutated and isinstance(scope.get(name), step_state.CONTAINERS)
            if name in scope and name not in source.assigned and not is_state:
                reached.append((name, self._global(scope[name], source.attributes, set())))
        package = function.__globals__.get("__package__")
        imported = [self._imported(name, package) for name in source.imports]
        defaults = self._of(function.__defaults__), self._of(function.__kwdefaults__)
        return source.text, reached, imported, *defaults

    def _global(self, value: Any, attributes: tuple[str, ...], visited: set[str]) -> Any:
        if isinstance(value, flags.FlagValues):
            return [self._of(value[name].value) for name in attributes if name in value]
        is_own_module = inspect.ismodule(value) and self.own.holds(value.__name__)
        if not is_own_module or value.__name__ in visited:
            return self._of(value)
        members, visited = vars(value), visited | {value.__name__}
        named = (name for name in attributes if name in members)
        return [(name, self._global(members[name], attributes, visited)) for name in named]

    def _imported(self, name: str, package: str | None) -> str | None:
        spec = self.own.spec_of(name, package)
        source = syntax.of_file(str(spec.origin)) if spec else None
        return source.text if source else None

    def _module(self, module: types.ModuleType) -> Any:
        return module.__name__.partition(".")[0]

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind):
            return package_and_name(kind, kind.__module__)
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc_", "_tf_")) or _has_source(member)
        }
        configurable = gin_private.by_object(kind)
        bases, named = self._of(kind.__bases__), self._named(members)
        return bases, named, self._bindings(configurable) if configurable else None

    def _is_own(self, kind: type) -> bool:
        return self.own.holds(kind.__module__)

    def _bindings(self, configurable: gin_private.Configurable) -> Any:
        bound = gin.get_bindings(configurable.wrapped, resolve_references=False)
        return self._named(bound) if bound else None


def _has_source(member: Any) -> bool:
    code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
    if code is None or code.co_filename == "<string>":
        return False
    return code.co_name not in ("__annotate__", "_replace")
