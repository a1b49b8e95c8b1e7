"""Tries a task's filters on its first examples, one step at a time, to show what each drops."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cache_tool.building import decontaminating, units
from cache_tool.building.findings import Findings
from tasks.bridge.descriptions import TaskDescription
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.preprocessors import cleaning, python_steps, steps
from tasks.preprocessors.steps import ORIGIN
from tasks.staleness import definition

_EXAMPLES, _BYTES, _SHOWN = 1000, 8 << 20, 3


@dataclasses.dataclass(frozen=True)
class StepTrial:
    """What one step did."""

    name: str
    given: int
    dropped: int
    examples: list[tuple[str | None, dict[str, Any]]]  # A few that it dropped, each with its place.


def in_first_examples(task: TaskDescription, split: str) -> Iterator[StepTrial]:
    """For each step before the cache that gets chunks, and may filter."""
    remaining = units.chunk_steps(task)
    filters = [n for n, step in enumerate(remaining.steps) if steps.may_filter(step)]
    if not filters:
        return
    remaining = decontaminating.bound(remaining, decontaminating.runs_of(task))
    cut = units.cut(task, split)
    place_of = functools.partial(_place_of, task, cut)
    with definition.leaving_no_state(task), python_steps.naming_the_example(place_of):
        chunk = _first_examples(task, split, cut)
        for index, step in enumerate(remaining.steps[: filters[-1] + 1]):
            if not chunk.num_rows:
                break
            given, chunk = chunk, remaining[index : index + 1].on_chunk(chunk, 0)
            if index not in filters:
                continue
            gone = given.take(_rows_gone(given, chunk)[:_SHOWN])
            dropped = given.num_rows - chunk.num_rows
            yield StepTrial(steps.name_of(step), len(given), dropped, _placed(gone, place_of))


def _first_examples(task: TaskDescription, split: str, cut: list[units.Unit]) -> Chunk:
    readers = (units.read(task, split, unit, 0, Findings()) for unit in cut)
    parts: list[Chunk] = []
    for _, chunk in itertools.chain.from_iterable(readers):
        parts.append(chunk)
        if sum(map(len, parts)) >= _EXAMPLES or sum(part.nbytes for part in parts) >= _BYTES:
            break
    return chunks.concat(parts or [chunks.NOTHING])[:_EXAMPLES]


def _rows_gone(given: Chunk, result: Chunk) -> np.ndarray:
    """By their origins, or else by their content. None if the step has changed that too."""
    if not result.num_rows:
        return np.arange(given.num_rows)
    if ORIGIN in result.schema.names and len(given[ORIGIN].unique()) == len(given):
        return np.flatnonzero(~np.isin(given[ORIGIN], result[ORIGIN]))
    names = chunks.features_of(given).schema.names
    if set(names) <= set(result.schema.names):
        before, after = (cleaning.hashes(each, names)["low"] for each in (given, result))
        if np.isin(after, before).all():
            return np.flatnonzero(~np.isin(before, after))
    return np.zeros(0, np.int64)


def _placed(
    examples: Chunk, place_of: Callable[[int], str | None]
) -> list[tuple[str | None, dict[str, Any]]]:
    has_origins = ORIGIN in examples.schema.names
    origins = examples[ORIGIN].to_pylist() if has_origins else [0] * len(examples)
    columns = chunks.columns_of(chunks.features_of(examples))
    rows = zip(*map(python_steps.python_values, columns.values()), strict=True)
    values = (dict(zip(columns, row, strict=True)) for row in rows)
    return list(zip(map(place_of, origins), values, strict=True))


def _place_of(task: TaskDescription, cut: list[units.Unit], origin: int) -> str | None:
    own = [unit for unit in cut if unit.first_piece <= origin >> units.LINE_BITS]
    return units.place_of(task, own[-1], origin) if own else None
