"""Works out which tasks and mixtures `--tasks` and `--excluded_tasks` mean."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import seqio

from tasks.bridge.descriptions import (
    Description,
    MixtureDescription,
    TaskDescription,
    TaskOrMixture,
    describe,
)
from tasks.defining import registry
from tasks.errors import TaskcacheError, suggestion
from tasks.mixing import tree


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the flags chose."""

    tasks: list[TaskDescription]  # With the members of the mixtures whose rate is not 0.
    mixtures: list[MixtureDescription]
    by_entry: dict[str, list[TaskDescription]]  # The tasks that each entry of `--tasks` came to.


def select(entries: Sequence[str], excluded: Sequence[str]) -> Selection:
    """Raises for an entry that matches nothing."""
    if not registry.everything():
        raise TaskcacheError(
            "No task is defined. Call tasks.register(...) in a module, or bind NAME/Task.source in"
            " gin."
        )
    left_out = {name for entry in excluded for name in _names_excluded_by(entry)}
    mixtures: dict[str, MixtureDescription] = {}
    by_entry: dict[str, list[TaskDescription]] = {}
    for entry in entries or [".*"]:
        matches = [describe(match) for match in _matching(entry)]
        if not matches:
            raise TaskcacheError(f"--tasks={entry} matches no task or mixture.{_hint(entry)}")
        for match in matches:
            if isinstance(match, MixtureDescription) and match.name not in left_out:
                mixtures[match.name] = match
        reached = (task for match in matches for task in _tasks_of(match))
        by_entry[entry] = [task for task in reached if task.name not in left_out]
    chosen = {task.name: task for tasks in by_entry.values() for task in tasks}
    if not chosen:
        raise TaskcacheError("--excluded_tasks leaves no task.")
    return Selection([chosen[name] for name in sorted(chosen)], list(mixtures.values()), by_entry)


def task_named(name: str) -> TaskDescription:
    """A registered task, or one that only a plain mixture holds."""
    if name in seqio.TaskRegistry.names():
        return describe(seqio.TaskRegistry.get(name))
    for definition in registry.everything():
        for task in _tasks_of(describe(definition)):
            if task.name == name:
                return task
    raise TaskcacheError(
        f"A worker has no task '{name}'. Workers get only what --gin_file and --module_import"
        " define."
    )


def _names_excluded_by(entry: str) -> Iterator[str]:
    for match in _matching(entry):
        if isinstance(match, seqio.Task):
            yield match.name
        # A regex that happens to match a mixture's name should not take all its members out.
        elif match.name == entry:
            yield match.name
            yield from (task.name for task in _tasks_of(describe(match)))


def _hint(entry: str) -> str:
    everything = registry.everything()
    if any(isinstance(task, seqio.Task) and describe(task).family == entry for task in everything):
        return f" Its tasks are '{entry}_.*'."
    if re.search(r"(?<!\.)\*", entry):
        return " Entries are regexes: write .* for any text."
    return suggestion(entry, (definition.name for definition in everything)) or (
        " `list` shows those that --gin_file and --module_import define; without them, the demo's."
    )


def _matching(entry: str) -> list[TaskOrMixture]:
    try:
        pattern = re.compile(entry)
    except re.error as error:
        raise TaskcacheError(
            f"'{entry}' is not a regex ({error}). Write .* for any text."
        ) from None
    everything = registry.everything()
    return [each for each in everything if each.name == entry or pattern.fullmatch(each.name)]


def _tasks_of(chosen: Description) -> list[TaskDescription]:
    if isinstance(chosen, TaskDescription):
        return [chosen]
    return list(tree.resolve(chosen, None).tasks())
