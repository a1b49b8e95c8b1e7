"""Brings a run to where a saved state stood, and onto a new course if one was allowed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import seqio
from absl import logging

from tasks.batching.feed import Progress
from tasks.batching.groups import Begun
from tasks.bridge.descriptions import describe
from tasks.core.ranges import offsets_of
from tasks.defining import registry
from tasks.errors import TaskcacheError, TransientError
from tasks.loading import changes, identity, saved_state
from tasks.loading.arguments import Arguments
from tasks.loading.run import Run
from tasks.loading.saved_state import State
from tasks.migrations import format_1, state_1
from tasks.mixing.schedule import Phase
from tasks.mixing.stream import MixPosition
from tasks.reading.pipeline import Pipeline
from tasks.reading.sizes import Sizes

# Gives a run on the builds whose ids start as given, and else on the latest.
OpenRun = Callable[[Mapping[str, str]], Run]


def resume(
    saved: Mapping[str, Any], arguments: Arguments, allow: Any, open_run: OpenRun
) -> tuple[Run, Progress]:
    """As `Loader.set_state`."""
    allow = changes.checked_words(allow)
    if saved_state.version_of(saved) == 1:
        saved = _migrated(saved, arguments, open_run)
    state = saved_state.from_json(saved)
    changes.check_arguments(state.arguments, arguments.saved())
    builds = {name: task.build for name, task in state.tasks.items() if task.build}
    run = open_run({} if changes.DATA in allow else builds)
    changed = changes.allowed_changes(state, run, allow)
    removed = {
        name: dataclasses.replace(task, shares=None, units=None, rates=None)
        for name, task in sorted(state.tasks.items())
        if name not in run.tasks
    }
    progress, phases = state.progress, state.phases
    if changed:
        logging.warning("The run changes course: %s.", "; ".join(changed.values()))
        phases = _phases_from_here(run, state)
        stream = {**progress.stream, "clock": 0, "ended": []}
        progress = dataclasses.replace(progress, stream=stream)
    in_group = [name for name in removed if progress.group and name in progress.group.draws]
    opened = {name: _pipeline_of_removed(run, name, removed[name]) for name in in_group}
    finishing = {name: pipeline for name, pipeline in opened.items() if pipeline}
    if gone := [name for name in in_group if name not in finishing]:
        progress = _without(run, progress, gone)
    run = run.resumed(state.sizes, phases, removed, finishing)

    def by_new_names(counts: np.ndarray) -> np.ndarray:
        rows = dict(zip(state.stream_names, counts, strict=True))
        return np.array([rows.get(name, 0 * counts[0]) for name in run.stream_names])

    drawn, delivered = by_new_names(progress.drawn), by_new_names(progress.delivered)
    return run, dataclasses.replace(progress, drawn=drawn, delivered=delivered)


def _phases_from_here(run: Run, state: State) -> list[Phase]:
    totals = state.progress.drawn * run.mix.request.host.count
    drawn = {name: (row[0], row[1]) for name, row in zip(state.stream_names, totals, strict=True)}
    with run.choices.in_force():
        return run.planner.plan(run.arguments.provider, drawn).phases


def _pipeline_of_removed(run: Run, name: str, saved: identity.TaskIdentity) -> Pipeline | None:
    """None unless the task is still defined as it was, and its build is there."""
    members = seqio.get_subtasks(run.arguments.provider.original)
    task = next((each for each in members if each.name == name), registry.registered(name))
    if not isinstance(task, seqio.Task):
        return None
    choices = dataclasses.replace(run.choices, wanted={name: saved.build or ""}, made={})
    try:
        with choices.in_force():
            pipeline = run.mix.pipeline_beside(describe(task))
        changes.has_grown(name, saved, identity.of_pipeline(pipeline))
    except TransientError:
        raise  # Another host may have reached it.
    except TaskcacheError:
        return None
    return pipeline


def _without(run: Run, progress: Progress, gone: list[str]) -> Progress:
    """Makes a new group of what the other tasks had left in the current one."""
    assert progress.group is not None
    if run.arguments.readers.count > 1 and not run.arguments.global_batch_size:
        raise TaskcacheError(
            f"The current group cannot be finished without '{gone[0]}', whose definition or build"
            " is gone: the hosts of this finite pass have each taken other rows of it."
        )
    draws, done = progress.group.draws, progress.group.done
    bounds = offsets_of([draw.examples for draw in draws.values()])
    marks = dict(zip(draws, np.split(done, bounds[1:-1]), strict=True))
    for name in gone:
        message = "The definition or build of '%s' is gone, so its last %d examples are dropped."
        logging.warning(message, name, np.count_nonzero(~marks.pop(name)))
    left_out = np.concatenate([np.zeros(0, bool), *marks.values()])
    group = Begun({name: draws[name] for name in marks}, 0, left_out, left_out)
    return dataclasses.replace(progress, group=None if left_out.all() else group)


def _migrated(old: Mapping[str, Any], arguments: Arguments, open_run: OpenRun) -> dict[str, Any]:
    """The JSON of a state of this release."""
    state_1.check_form(old)
    changes.check_arguments(old["arguments"], arguments.saved())
    names = (task.name for task in seqio.get_subtasks(arguments.provider.original))
    format_1_builds = dict.fromkeys(names, format_1.ID_START)
    run = open_run(format_1_builds)
    given, mix = run.arguments, run.mix
    routes = [pipeline.route for pipeline in mix.pipelines.values()]
    starts = [phase.start for phase in mix.plan.phases]
    rates = [[phase.rates.get(name, 0.0) for name in mix.pipelines] for phase in mix.plan.phases]
    state_1.check(
        old,
        routes,
        None if run.planner.has_sampled else (starts, rates, mix.stop_on_empty),
        identity.conversion(given),
    )
    sizes = Sizes(**vars(run.sizes) | state_1.sizes(mix.request.host.count))
    run = run.resumed(sizes, mix.plan.phases, {}, {})
    open_task = run.stream(MixPosition()).open_task
    stream, examples = state_1.stream(old, routes, starts, open_task, given.in_tf_data)
    if given.in_tf_data and len(starts) > 1:
        if given.has_foreign_converter and given.converter and given.converter.pack:
            with run.choices.in_force():
                mean = run.planner.mean(mix.plan.phases[0].rates, "tokens", mix.name)
            examples *= sum(given.lengths.values()) / mean
        passed = examples * mix.request.host.count
        phases = [dataclasses.replace(each, start=each.start - passed) for each in mix.plan.phases]
        run = run.resumed(sizes, phases, {}, {})
    counts = run.start().delivered
    if not given.in_tf_data:
        counts[:, : len(old["delivered"][0])] = old["delivered"]
    return saved_state.to_json(run, Progress(vars(MixPosition(**stream)), None, counts, counts))
