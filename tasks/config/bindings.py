"""Resolves gin's bindings into plain Python objects, and notes which bindings were reached.

gin injects a binding when a function is called, but a preprocessor is called long after its
task's scope has closed. So each reference becomes `partial(function, **its bindings)` at once.
"""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gin
import seqio

from tasks import vocabularies
from tasks.bridge import gin_private
from tasks.config import names
from tasks.config.parsing import Binding
from tasks.core.definition import Definition, made_by_gin
from tasks.errors import TaskcacheError, suggestion
from tasks.preprocessors import steps
from tasks.sources.provider import Provider
from tasks.vocabularies.named import NamedVocabulary


@dataclasses.dataclass(frozen=True)
class Scopes:
    """Where a value stands. Later scopes win, and all win over unscoped bindings."""

    owner: tuple[str, ...]  # The scopes of the task or mixture.
    active: tuple[str, ...]

    @classmethod
    def of(cls, *owner: str) -> "Scopes":
        """The scopes of a definition's own arguments."""
        return cls(owner, owner)

    def inside(self, reference: gin_private.Reference) -> "Scopes":
        """As in gin, a reference's own scope replaces the current one.

        The owner can still override it.
        """
        if not reference.scopes:
            return self
        own = ["/".join(reference.scopes[: end + 1]) for end in range(len(reference.scopes))]
        nested = [f"{owner}/{own[-1]}" for owner in self.owner]
        # A macro only stands for its value, so it keeps the current scopes too.
        kept = self.active if reference.configurable.selector == gin_private.MACRO else ()
        return Scopes(self.owner, (*kept, *own, *nested))


class Resolver:
    """Reads gin's table as it is when the resolver is made."""

    def __init__(
        self, history: Iterable[Binding], name_of: Callable[[str, str], str | None]
    ) -> None:
        """`name_of(scope, selector)` names the task or mixture that a reference stands for."""
        self.table = gin_private.bindings()
        self.reached: set[tuple[str, str]] = set()
        self._name_of = name_of
        self._values: dict[tuple[str, str], list[Any]] = collections.defaultdict(list)
        self._places: dict[int, str] = {}
        for binding in history:
            self._values[binding.scope, binding.selector].append(binding.value)
            self._places.update((id(part), binding.place) for part in _references(binding.value))
        self._touched: set[tuple[Scopes, str]] = set()
        self._users_bindings: dict[str, set[str]] = collections.defaultdict(set)
        for scope, selector in self.table:
            if scope and not names.is_library(selector):
                self._users_bindings[scope].add(selector)

    def arguments(
        self, selector: str, scopes: Scopes, given: Mapping[str, Any], defaults: bool = True
    ) -> dict[str, Any]:
        """A call's arguments. Scoped bindings beat Python's, which beat unscoped bindings."""
        self.touch(selector, scopes)
        unscoped = self.table.get(("", selector), {}) if defaults else {}
        bound = {
            **{name: value for name, value in unscoped.items() if name not in given},
            **self.scoped(selector, scopes),
        }
        kept = {
            name: self.rebind(value, scopes, defaults)
            for name, value in given.items()
            if name not in bound
        }
        return {**kept, **{name: self.resolve(value, scopes) for name, value in bound.items()}}

    def scoped(self, selector: str, scopes: Scopes) -> dict[str, Any]:
        """The bindings that beat a Python argument, not yet resolved."""
        return {
            name: value
            for scope in scopes.active
            for name, value in self.table.get((scope, selector), {}).items()
        }

    def touch(self, selector: str, scopes: Scopes) -> None:
        """Marks a configurable's bindings as reached, with all that they ever referred to."""
        if (scopes, selector) not in self._touched:
            self._touched.add((scopes, selector))
            for key in ((scope, selector) for scope in ("", *scopes.active)):
                self.reached.add(key)
                self.touch_value([self._values.get(key), self.table.get(key)], scopes)

    def touch_value(self, value: Any, scopes: Scopes) -> None:
        """Marks all that a bound value refers to as reached."""
        for reference in _references(value):
            if isinstance(reference, gin_private.Reference):
                inner = scopes.inside(reference)
                if reference.configurable.selector == gin_private.MACRO:
                    inner = Scopes(inner.owner, tuple(dict.fromkeys(inner.active)))
                    key = reference.config_key
                    if (inner, repr(key)) not in self._touched:
                        self._touched.add((inner, repr(key)))
                        self.touch_value([self._values.get(key), self.table.get(key)], inner)
                else:
                    self.touch(reference.configurable.selector, inner)

    def resolve(self, value: Any, scopes: Scopes) -> Any:
        """A bound value as a Python object."""
        if isinstance(value, gin_private.UnknownReference):
            hint = suggestion(value.selector.rpartition(".")[2], names.known())
            hint = hint or (" Is its module imported?" if "." in value.selector else "")
            raise TaskcacheError(
                f"{self._where(value)}nothing configurable is named '{value.selector}'.{hint}"
            )
        if not isinstance(value, gin_private.Reference):
            return _map_items(value, lambda item: self.resolve(item, scopes))
        configurable, scope = value.configurable, "/".join(value.scopes)
        if configurable.selector == gin_private.CONSTANT:
            if (constant := value.scoped_configurable_fn()) is gin.REQUIRED:
                raise TaskcacheError(
                    f"{self._where(value)}%gin.REQUIRED has not been replaced by a value."
                )
            return constant
        if configurable.selector == gin_private.MACRO:
            if value.config_key not in self.table:
                hint = suggestion(
                    scope, (name for name, selector in self.table if selector == gin_private.MACRO)
                )
                raise TaskcacheError(f"{self._where(value)}the macro %{scope} has no value.{hint}")
            return self.resolve(self.table[value.config_key]["value"], scopes.inside(value))
        if name := self._name_of(scope, configurable.selector):
            return name
        scopes = scopes.inside(value)
        arguments = self.arguments(configurable.selector, scopes, {})
        if not value.evaluate:
            return self.in_scope(_bound(configurable.wrapped, arguments), scopes)
        with gin.config_scope(value.scopes or _gin_scope(scopes.active)):
            made = construct(configurable.wrapped, arguments, f"{self._where(value)}{_in(scopes)}")
        return self.in_scope(made, scopes)

    def rebind(self, value: Any, scopes: Scopes, defaults: bool = True) -> Any:
        """An object that Python made, with the bindings applied.

        The very same object if none applies.

        Args:
            value: an argument of a task or mixture.
            scopes: where it stands.
            defaults: whether unscoped bindings apply to functions too, as they do within our own
                definitions.
        """
        if isinstance(value, seqio.Task | seqio.Mixture | type):
            return value
        if isinstance(value, NamedVocabulary):
            return self._remade(value, vocabularies.vocabulary, value.arguments, scopes, True)
        if isinstance(value, Definition):
            return self.in_scope(
                self._remade(value, type(value), value.arguments, scopes, True), scopes
            )
        if isinstance(value, seqio.Feature):
            return self._remade(value, type(value), dict(vars(value)), scopes, False)
        function, keywords = steps.function_and_keywords(value)
        if maker := steps.maker_of(value):
            return self._remade(value, maker, keywords, scopes, defaults)
        if not inspect.isfunction(function):
            return self.in_scope(
                _map_items(value, lambda item: self.rebind(item, scopes, defaults)), scopes
            )
        if configurable := gin_private.by_object(function):
            arguments = self.arguments(configurable.selector, scopes, keywords, defaults)
        elif configurable := gin_private.by_object(function, under_decorators=True):
            # The decorator may not pass keywords on, so only those given are replaced;
            # the scope does the rest.
            bound = self.scoped(configurable.selector, scopes)
            arguments = {
                **keywords,
                **{name: self.resolve(bound[name], scopes) for name in keywords if name in bound},
            }
        else:
            arguments = keywords
        return self.in_scope(
            value if same(arguments, keywords) else _bound(function, arguments), scopes
        )

    def _remade(
        self, value: Any, maker: Any, given: dict[str, Any], scopes: Scopes, defaults: bool
    ) -> Any:
        configurable = gin_private.by_object(maker)
        if configurable:
            arguments = self.arguments(configurable.selector, scopes, given, defaults)
        else:
            arguments = self.rebind(given, scopes, defaults)
        if same(arguments, given):
            return value
        remade = construct(maker, arguments, _in(scopes))
        if isinstance(value, Definition):
            remade.defined_in = value.defined_in
        return remade

    def in_scope(self, value: Any, scopes: Scopes) -> Any:
        """The user's step or generator, made to run in the scope, for what it may call."""
        function, keywords = steps.function_and_keywords(value)
        if not (isinstance(value, Provider) or _can_be_wrapped(function)):
            return value
        if not (scope := self._users_scope(scopes)):
            return value
        if isinstance(value, Provider):
            value = value.replace()
            value.gin_scope = scope
            return value
        # A family's scope has been put around it already, and would replace its member's.
        function = function.__wrapped__ if hasattr(function, "gin_scope") else function

        @functools.wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with gin.config_scope(scope):
                return function(*args, **kwargs)

        scoped.gin_scope = scope  # type: ignore[attr-defined]
        steps.runs_like(scoped, function)
        return _bound(scoped, keywords)

    def _users_scope(self, scopes: Scopes) -> list[str]:
        """One nested scope with the bindings of all active ones, since gin is only ever in one."""
        nested: list[str] = []
        for scope in (scope for scope in scopes.active if scope in self._users_bindings):
            nested += scope.split("/")
            for selector in self._users_bindings[scope]:
                key = "/".join(nested), selector
                self.table[key] = self.table[scope, selector]
                self.reached |= {key, (scope, selector)}
        return nested

    def _where(self, reference: Any) -> str:
        return f"{self._places[id(reference)]}: " if id(reference) in self._places else ""


def construct(maker: Callable[..., Any], arguments: Mapping[str, Any], context: str) -> Any:
    """Calls `maker`. Missing arguments, and errors of ours and seqio's, start with `context`."""
    name = maker.__name__
    signature = _signature(maker)
    for parameter in signature.parameters.values():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if (
            is_named
            and parameter.name not in arguments
            and any(parameter.default is d for d in (parameter.empty, gin.REQUIRED))
        ):
            if parameter.name == "dataset":
                raise TaskcacheError(
                    f"{context}{name} is a preprocessor. Write @{name}, without ()."
                )
            raise TaskcacheError(f"{context}{name} needs a binding for {name}.{parameter.name}.")
    try:
        with made_by_gin():
            return maker(**arguments)
    except (ValueError, TypeError) as error:
        if not isinstance(error, TaskcacheError) and not names.is_library(f"{maker.__module__}."):
            raise
        raise TaskcacheError(f"{context}{error}") from None


def _can_be_wrapped(step: Any) -> bool:
    """Whether this is a step of the user's that works the same within a wrapper."""
    # seqio passes a dataclass its arguments by replacing fields, which a wrapper would hide.
    if not callable(step) or isinstance(step, type) or dataclasses.is_dataclass(step):
        return False
    if inspect.isfunction(step):
        return not steps.chunk_function(step)
    return not type(step).__module__.startswith(("tasks.", "seqio.", "tensorflow."))


def same(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """Whether two sets of arguments hold the very same objects."""
    return new.keys() == old.keys() and all(new[name] is old[name] for name in new)


@functools.cache
def _signature(maker: Callable[..., Any]) -> inspect.Signature:
    if isinstance(maker, type) and issubclass(maker, Definition):
        return inspect.signature(functools.partial(maker.__init__, None))
    try:
        return inspect.signature(maker)
    except ValueError:  # Written in C.
        return inspect.Signature()


def _in(scopes: Scopes) -> str:
    return f"in scope '{scopes.active[-1]}', " if scopes.active else ""


def _gin_scope(active: tuple[str, ...]) -> list[str]:
    return active[-1].split("/") if active else []


def _bound(function: Any, keywords: Mapping[str, Any]) -> Any:
    return functools.partial(function, **keywords) if keywords else function


def _map_items(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container with `function` applied to its items; the same object if none changes."""
    if isinstance(value, dict):
        pairs = _map_items(items := list(value.items()), function)
        return value if pairs is items else dict(pairs)
    if type(value) not in (list, tuple):
        return value
    mapped = [function(item) for item in value]
    is_unchanged = all(new is old for new, old in zip(mapped, value, strict=True))
    return value if is_unchanged else type(value)(mapped)


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, gin_private.Reference | gin_private.UnknownReference):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _references(item)
