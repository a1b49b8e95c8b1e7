"""Caches the selected tasks that need it, and prints what the caches hold."""

import contextlib
from collections.abc import Iterator, Sequence

from absl import flags

from cache_tool import faster_tokenizers, selection, session, summary
from cache_tool.building import deciding, upkeep
from cache_tool.building.deciding import Decision
from cache_tool.building.failures import UserCodeError
from cache_tool.building.jobs import Job, Stage
from cache_tool.building.task import side_by_side
from cache_tool.building.workspace import Workspace
from cache_tool.engines.beam import BeamEngine
from cache_tool.engines.local import LocalEngine
from cache_tool.progress import say
from cache_tool.setup import Setup
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import layout, storage
from tasks.defining.per_file import TaskPerFile
from tasks.errors import TaskcacheError, TransientError
from tasks.reading.shelf import Shelf
from tasks.staleness import definition

Engine = BeamEngine | LocalEngine


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Decides about every task first, so that bad input stops the run before any long work."""
    chosen = selection.select(values.tasks, values.excluded_tasks)
    root = session.output_folder(values)
    tasks = _cacheable(chosen)
    families = _whole_families(tasks)
    for task in tasks:
        layout.check_names(task.name, [])
    inspections = [deciding.inspect(task, root, values) for task in tasks]
    decisions = [deciding.decide(inspection, root, values) for inspection in inspections]
    _clear_leftovers([decision.task for decision in decisions if not decision.build], root)

    to_build = [decision for decision in decisions if decision.build]
    definitions = {each.task.name: each.inspection.here.definition.record for each in to_build}
    engine: Engine = LocalEngine(values.workers, setup, definitions)
    if values.pipeline_options:
        engine = BeamEngine(values.pipeline_options, setup, definitions)
    faster_tokenizers.advise([decision.task for decision in to_build], setup.arguments)
    with contextlib.closing(engine):
        one_by_one = [[decision] for decision in to_build]
        for group in [to_build] if engine.builds_tasks_together else one_by_one:
            _build(group, root, engine, values)
    for family in families:
        # A cache in a folder that cannot be written is good all the same.
        with contextlib.suppress(storage.ForbiddenError):
            family.record_members(root)
    for decision in decisions:
        upkeep.refresh(decision, root, values)
    summary.show([(each.task, each.cache, each.status) for each in decisions], chosen.mixtures)
    summary.show_replaced(decisions, root)


def _cacheable(chosen: selection.Selection) -> list[TaskDescription]:
    lacking = "its preprocessors have no seqio.CacheDatasetPlaceholder()"
    for entry, tasks in chosen.by_entry.items():
        refused = [task.name for task in tasks if not task.supports_caching]
        if entry in refused or (refused and len(refused) == len(tasks)):
            name = entry if entry in refused else refused[0]
            raise TaskcacheError(f"It cannot be cached: {lacking}.", task=name)
    for task in chosen.tasks:
        if not task.supports_caching:
            say(f"{task.name}: skipped, because {lacking}")
    return [task for task in chosen.tasks if task.supports_caching]


def _whole_families(tasks: Sequence[TaskDescription]) -> list[TaskPerFile]:
    """The tasks' families that have their files on this host. Raises for one that has only some."""
    of_tasks = (task.original.family for task in tasks if task.family)
    families = [family for family in dict.fromkeys(of_tasks) if family.on_host]
    for family in families:
        if family.lacking:
            raise TaskcacheError(
                f"This host lacks {len(family.lacking):,} of the files that the TaskPerFile"
                f" '{family.name}' was cached from, such as '{family.lacking[0]}'.",
                remedy="Run the tool where all the files are. If they were withdrawn on purpose,"
                " add --allow_missing_files.",
            )
    return families


def _clear_leftovers(tasks: Sequence[TaskDescription], root: str) -> None:
    names = [name for name in storage.sizes_in(root) if name.startswith("taskcache-work-")]
    for task in tasks:
        workspace = Workspace(root, task.name)
        if workspace.has_leftovers(names):
            with workspace.lock.held():
                workspace.clear()


def _build(group: Sequence[Decision], root: str, engine: Engine, values: flags.FlagValues) -> None:
    with contextlib.ExitStack() as locks:
        building = []
        # In the order of their names, so two builders cannot each wait for the other.
        for decision in group:
            name = decision.task.name
            workspace = Workspace(root, name)
            locks.enter_context(workspace.lock.held())
            if Shelf(root, name).histories != decision.histories:  # Another builder has been here.
                vars(decision).update(vars(deciding.decide(decision.inspection, root, values)))
            if not decision.build:
                continue
            if values.overwrite:
                workspace.clear()  # It is asked for because of a change that we cannot see.
            if decision.status:
                doing = "appending" if decision.build.append else "rebuilding"
                say(f"{name}: {doing}: {decision.status}")
            locks.enter_context(_cleared_on_lasting_error(workspace))
            building.append((decision, decision.build, workspace))
        label = building[0][0].task.name if len(building) == 1 else f"{len(building)} tasks"
        with contextlib.ExitStack() as running:
            for decision, _, _ in building:
                observer = decision.inspection.observer
                observer.snapshot = running.enter_context(
                    definition.leaving_no_state(decision.task)
                )
                if not engine.builds_tasks_together:  # Else each job has an observer of its own.
                    running.enter_context(observer.watching())
            for stage in side_by_side(build.stages(workspace) for _, build, workspace in building):
                _run_stage(stage, engine, f"{label}: {stage.name}")
        for decision, build, workspace in building:
            committed = build.commit(workspace)
            upkeep.finish(decision, committed, workspace, values.seqio_view)
            workspace.clear()
            decision.cache = committed
            decision.status = "appended" if build.append else "built"
            for note in build.notes:
                say(f"{decision.task.name}: {note}")


def _run_stage(stage: Stage, engine: Engine, label: str) -> None:
    jobs = Job.unfinished(stage.jobs)
    if kept := len(stage.jobs) - len(jobs):
        say(f"{label}: keeping {kept:,} of {len(stage.jobs):,} finished jobs")
    if jobs:
        engine.run(label, jobs, sum(job.size for job in stage.jobs) - sum(job.size for job in jobs))


@contextlib.contextmanager
def _cleared_on_lasting_error(workspace: Workspace) -> Iterator[None]:
    """Finished work is kept, unless the input or the code must change, which would spoil it."""
    try:
        yield
    except (TaskcacheError, UserCodeError) as error:
        # After a failure of the user's code, the mending may be one that no fingerprint shows.
        if not isinstance(error, TransientError):
            with contextlib.suppress(TaskcacheError):
                workspace.lock.check()
                workspace.clear()
        raise
