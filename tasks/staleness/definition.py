"""The part of a fingerprint that reads no data: the source's settings, steps and features."""

import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import seqio

from tasks.bridge import gin_private
from tasks.bridge.descriptions import TaskDescription
from tasks.preprocessors import steps
from tasks.sources.base import FileSource
from tasks.sources.provider import Provider
from tasks.staleness import places, step_state
from tasks.staleness.digest import CODE, Digester

Record = dict[str, Any]

_MOST_PARTS = 256
_KEEP_NO_EXAMPLES = {"absl", "builtins", "logging", "numpy", "seqio", "tasks", "types", "typing"}


@dataclasses.dataclass(frozen=True)
class Definition:
    """A task as it is defined now."""

    record: Record  # What a manifest holds of it.
    paths: set[str]  # The strings in it that may name files.
    attributes: set[str]  # The names of those that its code reads of any object.
    packages: set[str]  # Those of the user's code, installed or not.
    folder: str | None  # The project's: paths within it are recorded without it.


def take(task: TaskDescription) -> Definition:
    """Hashes the task, as it was before any of its steps ran."""
    digesters: list[Digester] = []

    def part(value: Any, version: str | None = task.version) -> Record:
        digester = Digester()
        digest = digester.digest(value)
        digesters.append(digester)
        if version is not None:
            digester = digester_for(version)
            digest = digester.digest(value)
        parts = list(itertools.islice(digester.parts.items(), _MOST_PARTS))
        return {"hash": digest, "parts": list(map(list, parts))}

    before = steps_of(task)
    uses_eos = any(map(may_append_eos, before))
    record = {
        "version": task.version,
        "source": part(task.source),
        "holdout_key": holdout_key(task),
        "steps": [{"name": steps.name_of(step), **part(step)} for step in before],
        "features": {
            name: {**part(feature.vocabulary, None), "add_eos": uses_eos and feature.add_eos}
            for name, feature in task.output_features.items()
        },
    }
    folders = [places.folder_of(task.defined_in), *(each.own.folder for each in digesters)]
    return Definition(
        record,
        paths={path for digester in digesters for path in digester.paths},
        attributes={name for digester in digesters for name in digester.attributes},
        packages={digester.own.package for digester in digesters if digester.own.package},
        folder=next(filter(None, folders), None),
    )


def digester_for(version: str | None) -> Digester:
    """What hashes a source or step of a task with this `version=`."""
    return Digester() if version is None else _SettingsDigester()


def text_hash(task: TaskDescription) -> str | None:
    """Of the source and the steps before the tokenizer, without asking for the output features."""
    every = [*steps_of(task), *task.steps_after_cache]
    leading = itertools.takewhile(lambda step: not steps.is_tokenizer(step), every)
    parts = [task.version, task.source, holdout_key(task), *leading]
    return digester_for(task.version).digest(parts)


def changes(old: Record, new: Record, features: Collection[str]) -> Iterator[str]:
    """Each way in which two records differ. Only the named features count."""
    if old["version"] != new["version"]:
        yield f"version= was {old['version']!r}, and is now {new['version']!r}"
    if old["source"]["hash"] != new["source"]["hash"]:
        yield "the source's settings or code have changed" + _which(
            old["source"], new["source"], new
        )
    if old["holdout_key"] != new["holdout_key"]:
        yield "the source's holdout_key has changed"
    old_names, new_names = ([step["name"] for step in side["steps"]] for side in (old, new))
    if len(old_names) != len(new_names):
        yield f"the steps before the cache were {old_names}, and are now {new_names}"
    for was, step in zip(old["steps"], new["steps"], strict=False):
        if was["hash"] != step["hash"] and was["name"] != step["name"]:
            yield f"the step '{was['name']}' is now '{step['name']}'"
        elif was["hash"] != step["hash"]:
            yield f"the step '{was['name']}' has changed" + _which(was, step, new)
    for name in features:
        was, feature = old["features"].get(name), new["features"].get(name)
        if (was is None) != (feature is None):
            yield f"'{name}' is {'now' if feature else 'no longer'} an output feature"
        elif was and was["hash"] != feature["hash"]:
            yield f"the vocabulary of '{name}' has changed"
        elif was and was["add_eos"] != feature["add_eos"]:
            yield f"add_eos of '{name}' has changed"


def _which(old: Record, new: Record, whole: Record) -> str:
    before = dict(old["parts"])
    changed = [label for label, digest in new["parts"] if before.get(label, digest) != digest]
    if not changed:
        return ""
    if code := [label for label in changed if label.startswith(CODE)]:
        return f", in {code[0]}"
    has_code = any(label.startswith(CODE) for label, _ in new["parts"])
    if whole["version"] is not None or not has_code:
        return f", in the value of '{changed[0]}'"
    return (
        f", in the value of '{changed[0]}' (if that differs in each process, give the Task a"
        " version=, which stands for its code and the values that the code holds)"
    )


def steps_of(task: TaskDescription) -> list[Any]:
    """The steps before the cache, and first the task's class if it applies them in its own way."""
    own_class = [type(task.original)] if task.has_own_steps_before_cache else []
    return [*own_class, *task.steps_before_cache]


def holdout_key(task: TaskDescription) -> list[str]:
    """The source's `holdout_key`, in one form."""
    key = task.source.holdout_key if isinstance(task.source, FileSource) else None
    return [key] if isinstance(key, str) else sorted(key or ())


def may_append_eos(step: steps.Preprocessor) -> bool:
    """Whether the step may look at a feature's `add_eos`."""
    function, keywords = steps.function_and_keywords(step)
    if steps.is_tokenizer(step) and function is not seqio.preprocessors.tokenize_and_append_eos:
        return bool(keywords.get("with_eos"))
    return seqio.utils.add_kwargs_to_transform(step, output_features={}) is not step


def remember_state(task: TaskDescription, from_cache: bool = False) -> None:
    """Call this before the task's steps run, so that running them changes no hash."""
    for reach in _reaches(task, from_cache):
        step_state.remember(reach)


def leaving_no_state(
    task: TaskDescription, from_cache: bool = False
) -> contextlib.AbstractContextManager[step_state.Snapshot]:
    """Within this, the task's steps load anew what they load, and then forget what they saw."""
    reaches = _reaches(task, from_cache)
    if isinstance(task.source, Provider) and not from_cache:
        reaches.append(step_state.Reach(clear_caches=[task.source.forget_settings]))
    return step_state.restored(reaches)


def can_undo_a_run(task: TaskDescription, from_cache: bool = False) -> bool:
    """Whether `leaving_no_state` can keep its promise."""
    return not any(reach.has_foreign_state for reach in _reaches(task, from_cache))


def snapshot(task: TaskDescription) -> step_state.Snapshot:
    """The state of the task's source and steps, as it is now."""
    return step_state.Snapshot(_reaches(task, from_cache=False))


def _reaches(task: TaskDescription, from_cache: bool) -> list[step_state.Reach]:
    running = [*([] if from_cache else steps_of(task)), *task.steps_after_cache]
    own = list(filter(steps.runs_user_code, running))
    source = task.source
    is_plain = isinstance(source, FileSource) and not source.runs_python
    if not (from_cache or is_plain or isinstance(source, seqio.TfdsDataSource)):
        own.append(source)
    walkers = [_ReachFinder() for _ in own]
    for walker, value in zip(walkers, own, strict=True):
        walker.digest(value)
    return [walker.reach for walker in walkers]


class _ReachFinder(Digester):
    """Passes over the data that holds no state, which may be large."""

    def _items(self, container: Any) -> Any:
        items = container.values() if isinstance(container, Mapping) else container
        return [self._of(item) for item in items if type(item) not in (str, bytes, int, float)]

    def _library_instance(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | seqio.Vocabulary):
            return None
        content = super()._library_instance(value)
        is_opaque = content is self._of(type(value))
        is_harmless = type(value).__module__.partition(".")[0] in _KEEP_NO_EXAMPLES
        if isinstance(value, Iterator) or (is_opaque and not is_harmless):
            self.reach.has_foreign_state = True
        return content


class _SettingsDigester(Digester):
    """For a task with `version=`: the user's code and what it holds count for nothing."""

    def _own_function(self, function: types.FunctionType) -> Any:
        return _bindings_reached_by(function)

    def _function_attributes(self, function: types.FunctionType) -> Any:
        return None

    def _object(self, value: Any) -> Any:
        return _bindings_reached_by(value) if self._is_own(type(value)) else super()._object(value)

    def _class(self, kind: type) -> Any:
        return _bindings_reached_by(kind) if self._is_own(kind) else super()._class(kind)

    def _partial(self, partial: functools.partial[Any]) -> Any:
        function = partial.func
        is_own = self.own.holds(getattr(function, "__module__", ""))
        is_configurable = gin_private.by_object(function, under_decorators=True)
        return self._of(function) if is_own and not is_configurable else super()._partial(partial)


def _bindings_reached_by(value: Any) -> Any:
    digester = _BindingsDigester()
    digester.digest(value)
    return digester.bound


class _BindingsDigester(Digester):
    """Collects the gin bindings that some code reaches."""

    def __init__(self) -> None:
        super().__init__()
        self.bound: list[Mapping[str, Any]] = []

    def _bindings(self, configurable: gin_private.Configurable) -> Any:
        if bindings := super()._bindings(configurable):
            self.bound.append(bindings)
        return bindings
