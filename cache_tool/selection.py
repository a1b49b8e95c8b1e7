"""Works out which tasks and mixtures `--tasks` and `--excluded_tasks` mean."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import seqio

from tasks import registry
from tasks.errors import TaskcacheError, suggestion
from tasks.mixing import tree


@dataclasses.dataclass(frozen=True)
class Selection:
    """What the flags chose."""

    tasks: list[seqio.Task]  # With the members of the mixtures, apart from those whose rate is 0.
    mixtures: list[seqio.Mixture]
    by_entry: dict[str, list[seqio.Task]]  # The tasks that each entry of `--tasks` came to.


def select(entries: Sequence[str], excluded: Sequence[str]) -> Selection:
    """Raises for an entry that matches nothing."""
    everything = registry.everything()
    if not everything:
        raise TaskcacheError(
            "No task is defined. Call tasks.register(...) in a module, or bind NAME/Task.source in gin."
        )
    left_out = set()
    for entry in excluded:
        # A regex that happens to match a mixture's name should not take all its members out.
        matches = [p for p in _matching(entry, everything) if isinstance(p, seqio.Task) or p.name == entry]
        left_out |= {each.name for provider in matches for each in (provider, *_tasks_of(provider))}
    chosen: dict[str, seqio.Task] = {}
    mixtures: dict[str, seqio.Mixture] = {}
    by_entry = {}
    for entry in entries or [".*"]:
        matches = _matching(entry, everything)
        if not matches:
            family = [p.name for p in everything if getattr(getattr(p, "family", None), "name", None) == entry]
            hint = suggestion(entry, (p.name for p in everything))
            hint = hint or " `list` shows those that --gin_file and --module_import define; without them, the demo's."
            if family:
                hint = f" Its tasks are '{entry}_.*'."
            elif re.search(r"(?<!\.)\*", entry):
                hint = " Entries are regexes: write .* for any text."
            raise TaskcacheError(f"--tasks={entry} matches no task or mixture.{hint}")
        mixtures |= {p.name: p for p in matches if isinstance(p, seqio.Mixture) and p.name not in left_out}
        by_entry[entry] = [task for provider in matches for task in _tasks_of(provider) if task.name not in left_out]
        chosen |= {task.name: task for task in by_entry[entry]}
    if not chosen:
        raise TaskcacheError("--excluded_tasks leaves no task.")
    return Selection(sorted(chosen.values(), key=lambda task: task.name), list(mixtures.values()), by_entry)


def task_named(name: str) -> seqio.Task:
    """A registered task, or one that only a plain mixture holds."""
    if name in seqio.TaskRegistry.names():
        return seqio.TaskRegistry.get(name)
    for task in (task for provider in registry.everything() for task in _tasks_of(provider)):
        if task.name == name:
            return task
    raise TaskcacheError(f"A worker has no task '{name}'. Workers get only what --gin_file and --module_import define.")


def _matching(entry: str, providers: Iterable[tree.Provider]) -> list[tree.Provider]:
    try:
        pattern = re.compile(entry)
    except re.error as error:
        raise TaskcacheError(f"'{entry}' is not a regex ({error}). Write .* for any text.") from None
    return [provider for provider in providers if provider.name == entry or pattern.fullmatch(provider.name)]


def _tasks_of(provider: tree.Provider) -> list[seqio.Task]:
    return [provider] if isinstance(provider, seqio.Task) else list(tree.resolve(provider, None).tasks())
