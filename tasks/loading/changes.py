"""Compares a saved state with a loader, and refuses the differences that were not allowed."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tasks.errors import TaskcacheError
from tasks.loading.identity import TaskIdentity
from tasks.loading.run import Run
from tasks.loading.saved_state import State

RATES, TASKS, DATA = WORDS = ("rates", "tasks", "data")

_GO_BACK = "Go back to the definitions and data of that run, or start without the state."


def checked_words(allow: Any) -> set[str]:
    """The argument `allow`."""
    if isinstance(allow, str) or not isinstance(allow, Collection) or not set(allow) <= set(WORDS):
        raise TaskcacheError(f"allow must be a list of some of {list(WORDS)}, but is {allow!r}.")
    return set(allow)


def check_arguments(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raises unless a state's arguments are the loader's."""
    if ("num_shards" in saved) != ("num_shards" in given):
        was, now = ("without", "one") if "num_shards" in saved else ("with", "none")
        raise TaskcacheError(
            f"The state was saved {was} a global_batch_size, and this loader has {now}."
        )
    for name, value in given.items():
        if saved.get(name) != value:
            is_elastic = name in ("num_shards", "shard_index", "batch_size")
            raise TaskcacheError(
                f"The state was saved with {name}={saved.get(name)!r}, and this loader has"
                f" {value!r}.",
                remedy="Only a run with global_batch_size= can change that."
                if is_elastic
                else None,
            )


def allowed_changes(state: State, run: Run, allow: set[str]) -> dict[str, str]:
    """What has changed, by the word that allows it. Raises if `allow` does not cover all."""
    if state.identity["feature_converter"] != run.identity["feature_converter"]:
        raise _refused("the feature converter changed since")
    if state.identity["stop_on_empty"] != run.identity["stop_on_empty"]:
        raise _refused("stop_on_empty changed since")
    changes = {}
    before = {name: task for name, task in state.tasks.items() if task.shares is not None}
    added, removed = sorted(run.tasks.keys() - before), sorted(before.keys() - run.tasks)
    if added or removed:
        lists = ((added, "joined the mixture"), (removed, "left the mixture"))
        changes[TASKS] = " and ".join(f"{_listed(names)} {how}" for names, how in lists if names)
    known = [name for name in run.tasks if name in state.tasks]
    if grown := [name for name in known if has_grown(name, state.tasks[name], run.tasks[name])]:
        changes[DATA] = f"data was appended to {_listed(grown)}"
    kept = [(task, run.tasks[name]) for name, task in before.items() if name in run.tasks]
    if state.identity["phases"] != run.identity["phases"]:
        changes[RATES] = "the phases have changed"
    elif not _have_same_rates(kept, have_other_cause=bool(changes)):
        changes[RATES] = "the rates have changed"
    if changes and run.resumes_by_replay:
        raise TaskcacheError(
            f"Since the state was saved, {'; '.join(changes.values())}. This loader resumes by"
            " replay, and so allows no change.",
            remedy=_GO_BACK,
        )
    if missing := [word for word in changes if word not in allow]:
        raise TaskcacheError(
            f"Since the state was saved, {'; '.join(changes[word] for word in missing)}.",
            remedy=f"To go on so, call set_state(state, allow={sorted({*allow, *missing})}).",
        )
    return changes


def has_grown(name: str, saved: TaskIdentity, now: TaskIdentity) -> bool:
    """Whether data was appended to a task. Raises if anything else has changed."""
    if saved.steps != now.steps:
        raise _refused(f"the preprocessors or output features of '{name}' changed since")
    if saved.source != now.source:
        raise _refused(f"the source of '{name}', or the data in its files, changed since")
    if now.segments[: len(saved.segments)] != saved.segments:
        raise TaskcacheError(
            f"The state needs the data of build {saved.build} of '{name}', and this loader has"
            f" {now.build}, in which more has changed than files being appended.",
            remedy="If that build is still there, leave 'data' out of allow=, and the run goes on"
            " with it. Otherwise it was deleted, is in another cache folder, or has another"
            " definition than the task has now.",
        )
    return len(now.segments) > len(saved.segments)


def _have_same_rates(kept: list[tuple[TaskIdentity, TaskIdentity]], have_other_cause: bool) -> bool:
    """Of the tasks that stay. New tasks or data move the shares of rates that go by size."""
    if len(kept) < 2:
        return True
    if any(saved.units != now.units for saved, now in kept):
        return False
    if have_other_cause and all(saved.rates == now.rates for saved, now in kept):
        return True
    sides = [np.array([pair[side].shares for pair in kept]) for side in (0, 1)]
    before, after = (shares / np.maximum(shares.sum(axis=0), 1e-300) for shares in sides)
    return bool(np.allclose(before, after, rtol=1e-9, atol=0))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


def _refused(change: str) -> TaskcacheError:
    return TaskcacheError(
        f"The state was saved from another definition: {change}.", remedy=_GO_BACK
    )
