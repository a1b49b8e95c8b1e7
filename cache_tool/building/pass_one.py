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
from cache_tool.building import observing, runs, units
from cache_tool.building.failures import locating_errors
from cache_tool.building.jobs import Job, Part
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import encoding, features, index, stats
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.splits import is_training
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.steps import ORIGIN, Steps
from tasks.preprocessors.tokens import PRETOKENIZED

# Large, because each call into Arrow or NumPy may have to wait for the GIL on its way back.
_CHUNK_BYTES = 2 << 20


@dataclasses.dataclass
class Findings:
    """What pass one learns of some examples, besides their records."""

    tally: stats.Tally = dataclasses.field(default_factory=stats.Tally)
    features: dict[str, Any] | None = None
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    lines_in_pieces: dict[str, int] = dataclasses.field(default_factory=dict)
    observed: observing.Observations = dataclasses.field(default_factory=list)

    def add(self, other: "Findings") -> None:
        """Takes in the findings of more examples."""
        if self.features and other.features:
            _check_same_features(self.features, other.features)
        self.features = self.features or other.features
        self.tally.add(other.tally)
        self.skipped.update(other.skipped)
        self.lines_in_pieces |= other.lines_in_pieces
        self.observed += other.observed

    def to_json(self) -> dict[str, Any]:
        """The findings as JSON."""
        return {**vars(self), "tally": self.tally.to_json()}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> "Findings":
        """The reverse of `to_json`."""
        return cls(
            stats.Tally.from_json(value["tally"]),
            value["features"],
            collections.Counter(value["skipped"]),
            value["lines_in_pieces"],
            list(map(tuple, value["observed"])),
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
    unit: units.Unit
    seed: int
    count_characters: bool
    needs_process: bool = False

    def parts(self) -> Iterator[Part]:
        task = selection.task_named(self.task)
        steps = units.chunk_steps(task)
        counts = units.ReadCounts()
        compressed = any(piece.file.compression for piece in self.unit.pieces)
        # A unit that could not be cut makes several runs, which idle threads share.
        is_cut = not units.are_whole_files(task) and not compressed and self.size <= units.MAX_BYTES
        run_bytes = (
            2 * units.MAX_BYTES if is_cut else min(max(self.size // 8, 1 << 20), units.MAX_BYTES)
        )
        is_one_file = all(piece.file.path == self.unit.name for piece in self.unit.pieces)
        reader = units.read(task, self.split, self.unit, self.seed, counts)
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
        of_reading = Findings(skipped=counts.skipped, lines_in_pieces=counts.lines_in_pieces)
        yield (lambda: (None, of_reading)), 0

    def combine(self, results: list[tuple[runs.Run | None, Findings]]) -> Any:
        total = Findings()
        with locating_errors(self.task, self.split):
            for _, findings in results:
                total.add(findings)
        total.observed = observing.take(
            self.task, {each.file.location for each in self.unit.pieces}
        )
        return {
            "runs": [dataclasses.astuple(run) for run, _ in results if run],
            "findings": total.to_json(),
        }

    def _write_run(
        self, task: TaskDescription, steps: Steps, number: int, group: list[tuple[str, Chunk]]
    ) -> tuple[runs.Run | None, Findings]:
        try:
            with locating_errors(self.task, self.split, group[0][0]):
                tables, findings = self._records(task, steps, number, [chunk for _, chunk in group])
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
        if not tables:
            return None, findings
        table = pa.concat_batches(tables)
        del tables
        keys = np.arange(table.num_rows)
        if is_training(self.split):
            labels = self.seed, self.task, self.split, self.unit.number, number
            keys = (randomness.keys(table.num_rows, *labels) >> np.uint64(1)).astype(np.int64)
            order = np.argsort(keys)
            keys, table = keys[order], table.take(order)
        table = table.add_column(0, "key", pa.array(keys))
        return runs.write(f"{self.path}.{number}.run", table), findings

    def _records(
        self, task: TaskDescription, steps: Steps, number: int, parts: list[Chunk]
    ) -> tuple[list[pa.RecordBatch], Findings]:
        """Each example's record and row, and what was learnt of them."""
        tables, findings = [], Findings()
        # A foreign step is traced for each chunk, so it gets large ones.
        are_known = all(map(step_kinds.chunk_function, steps.steps))
        size = _CHUNK_BYTES if are_known else units.MAX_BYTES * 4
        for count, given in enumerate(chunks.resized(parts, size)):
            labels = self.seed, self.task, self.split, self.unit.number, number, count
            seed = randomness.seed_of(*labels)
            chunk, source_characters = finish_steps(task, steps, given, seed, self.count_characters)
            if not chunk.num_rows:
                continue
            origins = self._origins(chunk, given)
            chunk = step_kinds.without_tags(chunk)
            found = Findings(
                stats.count_tokens(chunk, task.output_features), features.describe(chunk.schema)
            )
            if self.count_characters:
                found.tally.sums.update(
                    {**source_characters, **stats.count_characters(chunk, task.output_features)}
                )
            findings.add(found)
            records = encoding.records(chunk)
            rows = _rows(chunk, records, origins, list(found.tally.lengths))
            tables.append(pa.record_batch({"record": records, "row": rows}))
        return tables, findings

    def _origins(self, result: Chunk, given: Chunk) -> np.ndarray:
        """Where a step has hidden them, the file is still known if there was only one."""
        if ORIGIN in result.schema.names:
            origins, bounds = step_kinds.origins_of(result)
            return origins[bounds[:-1]]
        first, last = (given.column(ORIGIN)[at].as_py() >> units.LINE_BITS for at in (0, -1))
        paths, start = self.unit.paths, self.unit.first_piece
        is_one_file = paths[first - start] == paths[last - start]
        return np.full(result.num_rows, first << units.LINE_BITS if is_one_file else 0)


def _rows(chunk: Chunk, records: pa.Array, origins: np.ndarray, measured: list[str]) -> pa.Array:
    """The bytes of each example's row in the index, with the lengths of the `measured` features."""
    rows = np.empty(chunk.num_rows, index.row_type(measured))
    rows["bytes"] = np.diff(chunks.text_bytes(records)[1])
    rows["piece"], rows["line"] = np.divmod(origins, 1 << units.LINE_BITS)
    for name in measured:
        rows[index.LENGTH + name] = np.diff(chunk.column(name).offsets.to_numpy())
    return chunks.from_text_bytes(rows.view(np.uint8), np.arange(len(rows) + 1) * rows.itemsize)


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
