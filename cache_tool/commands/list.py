"""Shows tasks, mixtures and what is cached."""

import seqio
from absl import flags

from cache_tool import selection, summary
from cache_tool.setup import Setup
from tasks.bridge.descriptions import (
    TaskDescription,
    members_of,
)
from tasks.cache import lookup
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError
from tasks.staleness import checks


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Checks caches as a reader does, within a bound."""
    chosen = selection.select(values.tasks, values.excluded_tasks)
    summary.show([(task, *_status(task)) for task in chosen.tasks], [])
    for mixture in chosen.mixtures:
        members = ", ".join(
            f"{member.name} ({_spelled(rate)})" for member, rate in members_of(mixture.original)
        )
        print(f"\nMixture '{mixture.name}': {members}")
    print(f"\nCache folders: {', '.join(lookup.folders())}")


def _status(task: TaskDescription) -> tuple[Cache | None, str]:
    if not task.supports_caching:
        return None, "cannot be cached"
    status = None
    for cache in lookup.complete_caches(task.name, lookup.folders()):
        try:
            for split in cache.splits:
                cache.shards(split)
                cache.stats(split)
            change = checks.first_change(task, cache)
        except TaskcacheError as error:
            status = status or f"unusable: {error}"
            continue
        if change is None:
            where = "" if cache.root == lookup.folders()[0] else f" in {cache.root}"
            return cache, f"cached{where}" + (
                "" if cache.manifest else ", unchecked (written by seqio)"
            )
        status = status or f"stale: {change}"
    return None, status or "not cached"


def _spelled(rate: object) -> str:
    return seqio.utils.function_name(rate) or repr(rate)
