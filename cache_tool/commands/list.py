"""Shows tasks, mixtures and what is cached."""

import seqio
from absl import flags

from cache_tool import selection, summary
from cache_tool.building import inspection, replaced
from cache_tool.setup import Setup
from tasks.bridge.descriptions import TaskDescription, members_of
from tasks.cache import lookup
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError
from tasks.reading import finding
from tasks.reporting import terminal
from tasks.staleness.fingerprint import TaskOnHost


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Checks caches as a reader does, within a bound."""
    chosen = selection.select(values.tasks, values.excluded_tasks)
    statuses = [(task, *_status(task)) for task in chosen.tasks]
    summary.show(statuses, [])
    if rows := [row for task, cache, _ in statuses for row in _build_rows(task, cache)]:
        print("\n" + terminal.table(("task", "build", "size", "use"), rows, left=(0, 1, 3)))
    for mixture in chosen.mixtures:
        members = ", ".join(
            f"{member.name} ({_spelled(rate)})" for member, rate in members_of(mixture.original)
        )
        print(f"\nMixture '{mixture.name}': {members}")
    print(f"\nCache folders: {', '.join(lookup.folders())}")


def _status(task: TaskDescription) -> tuple[Cache | None, str]:
    if not task.supports_caching:
        return None, "cannot be cached"
    try:
        cache = finding.require(task)
        for split in cache.splits:
            cache.shards(split)
            cache.stats(split)
    except finding.NotCachedError:
        return None, "not cached"
    except finding.StaleError as error:
        return None, f"stale: {error.change}"
    except TaskcacheError as error:
        return None, f"unusable: {error.cause}"
    status = "cached" if cache.root == lookup.folders()[0] else f"cached in {cache.root}"
    if not isinstance(cache, Build):
        return cache, f"{status}, unchecked (written by seqio)"
    return cache, status + ", no sample check" * inspection.lacks_sample_check(task, cache)


def _build_rows(task: TaskDescription, current: Cache | None) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    own = TaskOnHost(task, thorough=False).project
    for shelf in finding.shelves_of(task.name):
        for build in shelf.builds:
            projects = [name for name, builds in shelf.by_project.items() if build in builds]
            is_current = isinstance(current, Build) and current.folder == build.folder
            uses = ["current"] if is_current else ["earlier"] if own in projects else []
            uses += (f"of the project '{name}'" for name in projects if name != own)
            uses += [f"in {shelf.root}"] if shelf.root != lookup.folders()[0] else []
            size = summary.size_text(replaced.size_of(build))
            rows.append((task.name, build.id, size, ", ".join(uses)))
    return rows


def _spelled(rate: object) -> str:
    return seqio.utils.function_name(rate) or repr(rate)
