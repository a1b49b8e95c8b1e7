"""Pass one: preprocesses a unit, counts it, and writes its records as runs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from cache_tool import selection
from cache_tool.building import runs, units
from cache_tool.building.failures import locating_errors
from cache_tool.building.jobs import Job, Part
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import encoding, features, stats
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.splits import is_training
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.steps import Steps
from tasks.preprocessors.tokens import PRETOKENIZED

# Large, because each call into Arrow or NumPy may have to wait for the GIL on its way back.
_CHUNK_BYTES = 2 << 20


@dataclasses.dataclass
class Findings:
    """What pass one learns of some examples, besides their records."""

    tally: stats.Tally = dataclasses.field(default_factory=stats.Tally)
    features: dict[str, Any] | None = None
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Findings") -> None:
        """Takes in the findings of more examples."""
        if self.features and other.features:
            _check_same_features(self.features, other.features)
        self.features = self.features or other.features
        self.tally.add(other.tally)
        self.skipped.update(other.skipped)

    def to_json(self) -> dict[str, Any]:
        """The findings as JSON."""
        return {"tally": self.tally.to_json(), "features": self.features, "skipped": self.skipped}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Findings":
        """The reverse of `to_json`."""
        return cls(
            stats.Tally.from_json(value["tally"]),
            value["features"],
            collections.Counter(value["skipped"]),
        )


def _check_same_features(first: dict[str, Any], second: dict[str, Any]) -> None:
    for name in first.keys() | second.keys():
        if first.get(name) != second.get(name):
            raise TaskcacheError(
                f"Feature '{name}' is {first.get(name)} in some examples and {second.get(name)} in"
                " others. Only its first dimension may vary: pad it, or make it a tf.RaggedTensor."
            )


@dataclasses.dataclass(frozen=True)
class UnitJob(Job):
    """The result is `{"runs": [...], "findings": ...}`."""

    task: str
    split: str
    number: int
    unit: units.Unit
    seed: int
    count_characters: bool
    needs_process: bool = False

    def parts(self) -> Iterator[Part]:
        task = selection.task_named(self.task)
        steps = units.chunk_steps(task)
        skipped: collections.Counter[str] = collections.Counter()
        compressed = any(piece.file.compression for piece in self.unit.pieces)
        # A unit that could not be cut makes several runs, which idle threads share.
        is_cut = self.unit.shard is None and not compressed and self.size <= units.MAX_BYTES
        run_bytes = (
            2 * units.MAX_BYTES if is_cut else min(max(self.size // 8, 1 << 20), units.MAX_BYTES)
        )
        is_one_file = all(piece.file.path == self.unit.name for piece in self.unit.pieces)
        reader = units.read(task, self.split, self.unit, self.seed, skipped)
        for number in itertools.count():
            group, held = [], 0
            with locating_errors(self.task, self.split, self.unit.name if is_one_file else None):
                for file, chunk in reader:
                    group.append((file, chunk))
                    held += chunk.nbytes
                    if held >= run_bytes:
                        break
            if not group:
                break
            yield (
                functools.partial(self._write_run, task, steps, number, group),
                held // (3 if compressed else 1),
            )
        yield (lambda: (None, Findings(skipped=skipped))), 0

    def combine(self, results: list[tuple[runs.Run | None, Findings]]) -> Any:
        total = Findings()
        with locating_errors(self.task, self.split):
            for _, findings in results:
                total.add(findings)
        return {
            "runs": [dataclasses.astuple(run) for run, _ in results if run],
            "findings": total.to_json(),
        }

    def _write_run(
        self, task: TaskDescription, steps: Steps, number: int, group: list[tuple[str, Chunk]]
    ) -> tuple[runs.Run | None, Findings]:
        try:
            with locating_errors(self.task, self.split, group[0][0]):
                records, findings = self._records(
                    task, steps, number, [chunk for _, chunk in group]
                )
        except Exception:
            # Small files go through the steps together. Alone, the one at fault shows itself.
            if group[0][0] == group[-1][0]:
                raise
            for file, chunk in group:
                try:
                    with locating_errors(self.task, self.split, file):
                        self._records(task, steps, number, [chunk])
                except Exception as error:
                    raise error from error.__cause__
            raise
        group.clear()
        if not records:
            return None, findings
        column = pa.concat_arrays(records)
        del records
        keys = np.arange(len(column))
        if is_training(self.split):
            labels = self.seed, self.task, self.split, self.number, number
            keys = (randomness.keys(len(column), *labels) >> np.uint64(1)).astype(np.int64)
            order = np.argsort(keys)
            keys, column = keys[order], column.take(order)
        return runs.write(f"{self.path}.{number}.run", keys, column), findings

    def _records(
        self, task: TaskDescription, steps: Steps, number: int, parts: list[Chunk]
    ) -> tuple[list[pa.Array], Findings]:
        records, findings = [], Findings()
        # A foreign step is traced for each chunk, so it gets large ones.
        are_known = all(map(step_kinds.chunk_function, steps.steps))
        size = _CHUNK_BYTES if are_known else units.MAX_BYTES * 4
        for index, chunk in enumerate(chunks.resized(parts, size)):
            seed = randomness.seed_of(self.seed, self.task, self.split, self.number, number, index)
            chunk, source_characters = finish_steps(task, steps, chunk, seed, self.count_characters)
            if not chunk.num_rows:
                continue
            found = Findings(
                stats.count_tokens(chunk, task.output_features), features.describe(chunk.schema)
            )
            if self.count_characters:
                found.tally.sums.update(
                    {**source_characters, **stats.count_characters(chunk, task.output_features)}
                )
            findings.add(found)
            records.append(encoding.records(chunk))
        return records, findings


def tokenizes_last(task: TaskDescription) -> bool:
    """Whether the cache holds just what the tokenizer was given,
    so that source characters mean something.
    """
    return any(map(step_kinds.is_tokenizer, task.steps_before_cache[-1:]))


def finish_steps(
    task: TaskDescription, steps: Steps, chunk: Chunk, seed: int, count: bool
) -> tuple[Chunk, dict[str, int]]:
    """The chunk as it is cached, and its source characters if they are to be counted."""
    if not tokenizes_last(task):
        return steps.on_chunk(chunk, seed), {}
    chunk = steps[:-1].on_chunk(chunk, seed)
    # A subclass that applies its own steps leaves only the copies.
    suffix = "" if len(steps) else PRETOKENIZED
    counts = stats.count_source_characters(chunk, task.output_features, suffix) if count else {}
    return steps[-1:].on_chunk(chunk, seed) if chunk.num_rows else chunk, counts
