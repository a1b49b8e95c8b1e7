"""Defines the tasks and mixtures of gin's scopes, and overrides those from Python."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import seqio

from tasks import vocabularies
from tasks.bridge import seqio_private
from tasks.bridge.descriptions import TaskOrMixture
from tasks.config import names
from tasks.config.bindings import Resolver, Scopes, construct, same
from tasks.config.parsing import Binding
from tasks.core.definition import Definition
from tasks.defining import registry
from tasks.defining.mixture import Mixture, Phases
from tasks.defining.per_file import TaskPerFile
from tasks.defining.task import Task
from tasks.errors import TaskcacheError

TASK, FAMILY, MIXTURE = "tasks.Task", "tasks.TaskPerFile", "tasks.Mixture"
# A scope defines one of these by binding this parameter of it.
DEFINING = {TASK: "source", FAMILY: "source", MIXTURE: "tasks", "tasks.Phases": "starts"}
_CLASSES = {f"tasks.{kind.__name__}": kind for kind in (Task, TaskPerFile, Mixture, Phases)}


@dataclasses.dataclass
class _Origin:
    """A definition as it was before any binding, so that loading again starts afresh."""

    selector: str
    given: dict[str, Any]
    scopes: list[str]
    existing: Any = None  # The object that Python or an earlier load made.


class Definitions:
    """Only `commit` changes the registries, so a bad file changes nothing."""

    def __init__(self, history: Sequence[Binding]) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self.resolver = Resolver(
            history, lambda scope, selector: self._names.get((scope, selector))
        )
        self._made: list[tuple[Any, _Origin]] = []
        self._members = {p.name: p for p in registry.everything() if getattr(p, "family", None)}
        origins = self._origins()
        self.scopes = {scope for origin in origins.values() for scope in origin.scopes}
        for origin in origins.values():
            if origin.selector == FAMILY:
                self._make_members(self._make(origin), origin)
        members = {made.name for made, _ in self._made}
        for name, origin in origins.items():
            # A scope that binds the source of a family's member overrides it,
            # and defines nothing new.
            if origin.selector != FAMILY and (name not in members or origin.existing is not None):
                self._made.append((self._make(origin), origin))
        self._check_unambiguous()

    def commit(self) -> None:
        """Registers new definitions. Overridden ones change in place, for whoever holds them."""
        for name in self._members:  # Their files are no longer among their family's.
            seqio.TaskRegistry.remove(name)
        registry.register(made for made, origin in self._made if origin.existing is None)
        for made, origin in self._made:
            if origin.existing is not None and made is not origin.existing:
                vars(origin.existing).clear()
                vars(origin.existing).update(vars(made))
            vars(origin.existing or made)["_origin"] = dataclasses.replace(origin, existing=None)

    def _origins(self) -> dict[str, _Origin]:
        origins: dict[str, _Origin] = {}
        for provider in registry.everything():
            definition = getattr(provider, "family", None) or provider
            if definition.name not in origins:
                origins[definition.name] = _origin_of(definition)
        by_scope = {scope: origin for origin in origins.values() for scope in origin.scopes}
        by_scope |= {
            names.scope_of(name): _origin_of(member) for name, member in self._members.items()
        }
        for (scope, selector), bound in list(self.resolver.table.items()):
            if selector not in DEFINING or not scope or "/" in scope:
                continue
            name = (
                self.resolver.resolve(bound["name"], Scopes.of(scope)) if "name" in bound else None
            )
            origin = origins.get(name) if name else by_scope.get(scope)
            if name and scope in by_scope and by_scope[scope].given["name"] != name:
                raise TaskcacheError(
                    f"'{by_scope[scope].given['name']}' is defined already, and gin cannot"
                    " rename it."
                )
            if origin is None and DEFINING[selector] in bound:
                name = name or scope
                origin = origins[name] = by_scope[scope] = _Origin(
                    selector, {"name": name}, [names.scope_of(name)]
                )
            if origin is None:
                continue
            if origin.selector != selector and DEFINING[selector] in bound:
                kind = origin.selector.removeprefix("tasks.")
                raise TaskcacheError(
                    f"'{scope}' is a {kind}, and cannot be a {selector.removeprefix('tasks.')} too."
                )
            if scope not in origin.scopes:
                origin.scopes.insert(0, scope)
            self._names[scope, selector] = origin.given["name"]
        return origins

    def _make(self, origin: _Origin, fixed: Mapping[str, Any] | None = None) -> Any:
        existing, scopes = origin.existing, Scopes.of(*origin.scopes)
        is_ours = existing is None or isinstance(existing, Definition)
        given = {name: value for name, value in origin.given.items() if name not in (fixed or {})}
        arguments = {
            **self.resolver.arguments(origin.selector, scopes, given, is_ours),
            **(fixed or {}),
        }
        arguments["name"] = origin.given["name"]
        overrides = self.resolver.scoped(origin.selector, scopes)
        if origin.selector == TASK and "vocabulary" in overrides:
            _override_vocabulary(arguments, self._features_outrank_vocabulary(origin), keep=is_ours)
        if (
            existing is not None
            and "_origin" not in vars(existing)
            and same(arguments, origin.given)
        ):
            made = existing
        elif is_ours:
            kind = type(existing) if existing is not None else _CLASSES[origin.selector]
            made = construct(kind, arguments, "")
            made.defined_in = getattr(existing, "defined_in", None)
        else:
            made = _reconstructed(existing, arguments)
        if isinstance(made, Task) and arguments.get("preprocessors") is None:
            steps = list(made.preprocessors)
            if (bound_steps := self.resolver.rebind(steps, scopes)) is not steps:
                made = made.replace(preprocessors=bound_steps, prepare=None, keep_text=True)
                made.defined_in = getattr(existing, "defined_in", None)
        return made

    def _features_outrank_vocabulary(self, origin: _Origin) -> bool:
        """Whether the innermost scope that binds either one binds `output_features`."""
        bound = (self.resolver.table.get((scope, TASK), {}) for scope in reversed(origin.scopes))
        return "output_features" in next(
            each for each in bound if {"vocabulary", "output_features"} & each.keys()
        )

    def _make_members(self, family: TaskPerFile, origin: _Origin) -> None:
        vars(family)["_origin"] = dataclasses.replace(origin, existing=None)
        for task in family.tasks():
            scope = names.scope_of(task.name)
            self.scopes.add(scope)
            member = _Origin(TASK, task.arguments, [*origin.scopes, scope], task)
            # The family's scope chose the files, and must not choose them again for each member.
            source = self.resolver.in_scope(
                self.resolver.rebind(task.source, Scopes.of(scope)), Scopes.of(*member.scopes)
            )
            is_replaced = "source" in self.resolver.table.get((scope, TASK), {})
            made = self._make(member, {} if is_replaced else {"source": source})
            made.family = family
            self._made.append(
                (made, dataclasses.replace(member, existing=self._members.pop(task.name, None)))
            )

    def _check_unambiguous(self) -> None:
        owners = collections.defaultdict(list)
        for made, _ in self._made:
            owners[names.scope_of(made.name)].append(made.name)
        for scope, _ in self.resolver.table:
            if len(owners.get(scope, ())) > 1:
                raise TaskcacheError(
                    f"The scope '{scope}' would stand for each of {owners[scope]}. Rename one."
                )


def _origin_of(definition: Any) -> _Origin:
    if origin := vars(definition).get("_origin"):
        return dataclasses.replace(origin, scopes=list(origin.scopes), existing=definition)
    selector = TASK if isinstance(definition, seqio.Task) else MIXTURE
    if isinstance(definition, Definition):
        selector = next(
            name for name, kind in reversed(_CLASSES.items()) if isinstance(definition, kind)
        )
        given = dict(definition.arguments)
    else:
        given = (
            seqio_private.task_arguments if selector == TASK else seqio_private.mixture_arguments
        )(definition)
    return _Origin(selector, given, [names.scope_of(definition.name)], definition)


def _override_vocabulary(arguments: dict[str, Any], features_win: bool, keep: bool) -> None:
    """A scoped vocabulary must also reach output features that were spelled out."""
    vocabulary = arguments["vocabulary"] if keep else arguments.pop("vocabulary")
    features = arguments.get("output_features")
    if isinstance(features, Mapping) and not features_win:
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = vocabularies.vocabulary(vocabulary)
        replaced = {
            name: dataclasses.replace(feature, vocabulary=vocabulary)
            for name, feature in features.items()
            if not isinstance(feature.vocabulary, seqio.PassThroughVocabulary)
        }
        arguments["output_features"] = {**features, **replaced}


def _reconstructed(provider: TaskOrMixture, arguments: dict[str, Any]) -> TaskOrMixture:
    if "default_rate" in arguments and all(
        isinstance(entry, list | tuple) for entry in arguments["tasks"]
    ):
        raise TaskcacheError(
            f"'{provider.name}' is a plain seqio.Mixture, which does not remember who has its"
            " default rate. Bind its Mixture.tasks too."
        )
    try:
        return seqio_private.reconstructed(provider, **arguments)
    except (TypeError, ValueError) as error:
        raise TaskcacheError(
            f"Cannot override the plain seqio definition '{provider.name}': {error}"
        ) from None
