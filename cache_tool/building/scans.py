"""Passes over a finished cache: counting its characters afterwards, and checking it."""

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf

from cache_tool import progress
from cache_tool.building import pass_one, units
from cache_tool.building.failures import locating_errors
from cache_tool.building.findings import Findings
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import layout, stats
from tasks.cache.build import Build
from tasks.cache.decoding import Messages
from tasks.cache.folder import Cache
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.staleness import definition

T = TypeVar("T")


def character_counts(
    task: TaskDescription, cache: Cache, split: str, workers: int
) -> dict[str, int]:
    """The counts that `--enable_char_counts` would have written. Nothing is tokenized again."""
    features, wants_source = task.output_features, pass_one.tokenizes_last(task)

    def count(chunk: Chunk) -> stats.Tally:
        source = (
            stats.count_source_characters(chunk, features, PRETOKENIZED) if wants_source else {}
        )
        return stats.Tally(
            collections.Counter({**stats.count_characters(chunk, features), **source})
        )

    counts = dict(_scan(cache, split, count, workers, "counting characters").sums)
    if wants_source and not any(key.endswith(stats.SOURCE_CHARS) for key in counts):
        counts |= _source_counts(task, cache, split, workers)
    return counts


def verify(task: TaskDescription, cache: Cache, split: str, workers: int) -> None:
    """Raises unless every record is as it was written, and the stats are true of the records."""
    recorded = cache.stats(split)
    if isinstance(cache, Build):
        cache.check_rows(split)

    def count(chunk: Chunk) -> stats.Tally:
        tally = stats.count_tokens(chunk, task.output_features)
        if stats.has_characters(recorded):
            tally.sums.update(stats.count_characters(chunk, task.output_features))
            tally.sums.update(
                stats.count_source_characters(chunk, task.output_features, PRETOKENIZED)
            )
        return tally

    for key, value in _scan(cache, split, count, workers, "verifying").stats().items():
        if recorded.get(key, value if key.endswith(stats.CHARS) else None) != value:
            path = cache.path(layout.stats_name(split))
            raise cache.damaged(
                path, f"says that {key} is {recorded.get(key)}, and the shards hold {value}"
            )


def _scan(
    cache: Cache, split: str, count: Callable[[Chunk], stats.Tally], workers: int, doing: str
) -> stats.Tally:
    parse = cache.parser(split)

    def read(messages: Callable[[], Iterator[Messages]]) -> stats.Tally:
        return _sum(count(parse(batch)) for batch in messages())

    readers = cache.messages(split)
    return _sum(
        _on_threads(
            read, readers, workers, f"{cache.task}: {doing}", sum(cache.shards(split).values())
        )
    )


def _source_counts(task: TaskDescription, cache: Cache, split: str, workers: int) -> dict[str, int]:
    """For a cache without the text: reads the source again, as far as the tokenizer.

    Empty if it cannot.
    """
    steps = units.chunk_steps(task)[:-1]
    if any(step_kinds.has_trait(step, step_kinds.Trait.NEEDS_BUILD) for step in steps.steps):
        return {}
    seed = cache.manifest.seed if isinstance(cache, Build) else 0

    def count(unit: units.Unit) -> stats.Tally:
        parts = (chunk for _, chunk in units.read(task, split, unit, seed, Findings()))
        texts = (steps.on_chunk(chunk, seed) for chunk in chunks.resized(parts, units.MAX_BYTES))
        source = functools.partial(
            stats.count_source_characters, output_features=task.output_features
        )
        return _sum(
            stats.Tally(collections.Counter({**source(text), "examples": text.num_rows}))
            for text in texts
        )

    try:
        cut = units.cut(task, split)
    except (TaskcacheError, tf.errors.OpError):
        return {}
    with locating_errors(task.name, split), definition.leaving_no_state(task):
        counts = _sum(
            _on_threads(
                count, cut, workers, f"{task.name}: reading", sum(unit.size for unit in cut)
            )
        ).sums
    # Nothing else can tell whether seqio's tool saw the same source.
    return dict(counts) if counts.pop("examples", 0) == cache.stats(split)["examples"] else {}


def _on_threads(
    function: Callable[[T], stats.Tally], items: Sequence[T], workers: int, label: str, size: int
) -> Iterator[stats.Tally]:
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    try:
        with progress.bar(label, size) as advance:
            for tally in pool.map(function, items):
                advance(size // len(items))
                yield tally
    finally:
        pool.shutdown(cancel_futures=True)


def _sum(tallies: Iterable[stats.Tally]) -> stats.Tally:
    total = stats.Tally()
    for tally in tallies:
        total.add(tally)
    return total
