"""Pass one: preprocesses a unit, counts it, and writes its records as runs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from cache_tool import selection
from cache_tool.building import decontaminating, duplicates, observing, pass_two, runs, units
from cache_tool.building.failures import locating_errors
from cache_tool.building.findings import Findings
from cache_tool.building.jobs import Job, Part
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import encoding, features, index, stats
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.splits import is_training
from tasks.preprocessors import cleaning, python_steps
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.running import Steps
from tasks.preprocessors.steps import ORIGIN
from tasks.preprocessors.tokens import PRETOKENIZED

# Large, because each call into Arrow or NumPy may have to wait for the GIL on its way back.
_CHUNK_BYTES = 2 << 20


# Spools are numbered by their unit above these bits, and in order within them.
_SPOOL_BITS = 24

Outcome = tuple[runs.Run | None, duplicates.Spool | None, Findings]
Group = list[tuple[str, Chunk]]  # Chunks, each with the name of its file.


@dataclasses.dataclass(frozen=True)
class UnitJob(Job):
    """The result is `{"runs": [...], "spools": [...], "findings": ...}`.

    If the task deduplicates, it stops there, and its runs are those of its spools' hashes.
    """

    task: str
    split: str
    unit: units.Unit
    seed: int
    count_characters: bool
    word_runs: str | None  # The file of `decontaminating`, if the task has one.
    needs_process: bool = False

    def parts(self) -> Iterator[Part]:
        task, found = selection.task_named(self.task), Findings()
        steps = self.steps()
        compressed = any(piece.file.compression for piece in self.unit.pieces)
        # A unit that could not be cut makes several runs, which idle threads share.
        is_cut = not units.are_whole_files(task) and not compressed and self.size <= units.MAX_BYTES
        run_bytes = (
            2 * units.MAX_BYTES if is_cut else min(max(self.size // 8, 1 << 20), units.MAX_BYTES)
        )
        is_one_file = all(piece.file.path == self.unit.name for piece in self.unit.pieces)
        reader = units.read(task, self.split, self.unit, self.seed, found)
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
            yield GroupPart(self, number, group, steps), held // (3 if compressed else 1)
        yield (lambda: (None, None, found)), 0

    def combine(self, results: list[Outcome]) -> Any:
        total = Findings()
        with locating_errors(self.task, self.split):
            for *_, findings in results:
                total.add(findings)
        total.observed += self.observations()
        return {
            "runs": [dataclasses.astuple(run) for run, _, _ in results if run],
            "spools": [dataclasses.astuple(spool) for _, spool, _ in results if spool],
            "findings": total.to_json(),
        }

    def for_spool(self, spool: duplicates.Spool, copies: list[pass_two.Lane]) -> "SpoolJob":
        """The job that goes on with one of its spools."""
        key = duplicates.key_of(spool)
        own = dataclasses.replace(
            self, path=f"{self.path}-{spool.number}", size=spool.bytes, needs_process=False
        )
        return SpoolJob(**vars(own), spool=spool, copies=pass_two.within(copies, key, key + 1))

    def observations(self) -> observing.Observations:
        """What the user's code has read in this process since the last call."""
        return observing.take(self.task, {each.file.location for each in self.unit.pieces})

    def steps(self) -> Steps:
        """Those that it applies to chunks."""
        return self._all_steps()[: self._deduplicating_index()]

    def finish_group(self, steps: Steps, number: int, group: Group) -> Outcome:
        """Takes a group through the steps, and writes it. It empties the list, to save memory."""
        try:
            with locating_errors(self.task, self.split, group[0][0]):
                tables, findings = self._processed(steps, number, [chunk for _, chunk in group])
        except Exception:
            # Small files go through the steps together. Alone, the one at fault shows itself.
            if group[0][0] == group[-1][0]:
                raise
            for file, chunk in group:
                try:
                    with locating_errors(self.task, self.split, file):
                        self._processed(steps, number, [chunk])
                except Exception as error:
                    raise error from error.__cause__
            raise
        group.clear()
        if not tables:
            return None, None, findings
        with locating_errors(self.task, self.split):
            table, path = chunks.concat(tables), f"{self.path}.{number}"
            del tables
            if (index := self._deduplicating_index()) is not None:
                features = step_kinds.function_and_keywords(self._all_steps().steps[index])[1]
                own = (self.unit.number << _SPOOL_BITS) + number + 1
                spool, run = duplicates.write_spool(path, own, table, features.get("features"))
                return run, spool, findings
        keys = np.arange(table.num_rows)
        if is_training(self.split):
            labels = self.seed, self.task, self.split, self.unit.number, number
            keys = (randomness.keys(table.num_rows, *labels) >> np.uint64(1)).astype(np.int64)
            order = np.argsort(keys)
            keys, table = keys[order], table.take(order)
        return runs.write(f"{path}.run", table.add_column(0, "key", pa.array(keys))), None, findings

    def _all_steps(self) -> Steps:
        steps = units.chunk_steps(selection.task_named(self.task))
        return (
            decontaminating.bound(steps, decontaminating.load(self.word_runs))
            if self.word_runs
            else steps
        )

    def _deduplicating_index(self) -> int | None:
        """Among `_all_steps`, if it is still to come."""
        steps = enumerate(self._all_steps().steps)
        return next((index for index, step in steps if cleaning.deduplicates(step)), None)

    def _processed(
        self, steps: Steps, number: int, parts: list[Chunk]
    ) -> tuple[list[Chunk], Findings]:
        """Each example's record and row, or for a spool the example; and what was learnt."""
        task, tables, findings = selection.task_named(self.task), [], Findings()
        spools = self._deduplicating_index() is not None
        # A foreign step is traced for each chunk, so it gets large ones.
        are_known = all(map(step_kinds.chunk_function, steps.steps))
        size = _CHUNK_BYTES if are_known else units.MAX_BYTES * 4
        for count, given in enumerate(chunks.resized(parts, size)):
            labels = self.seed, self.task, self.split, self.unit.number, number, count
            seed = randomness.seed_of(*labels, *[steps.first_place] * isinstance(self, SpoolJob))
            with python_steps.naming_the_example(
                functools.partial(units.place_of, task, self.unit)
            ):
                if spools:
                    chunk = steps.on_chunk(given, seed, dropped=findings.dropped)
                else:
                    counts = self.count_characters
                    chunk, characters = _finish_steps(task, steps, given, seed, counts, findings)
            if not chunk.num_rows:
                continue
            origins, chunk = self._origins(chunk, given), step_kinds.without_tags(chunk)
            if spools:
                tables.append(chunks.with_columns(chunk, {ORIGIN: origins}))
                continue
            found = Findings(
                stats.count_tokens(chunk, task.output_features), features.describe(chunk.schema)
            )
            if self.count_characters:
                found.tally.sums.update(
                    {**characters, **stats.count_characters(chunk, task.output_features)}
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
        pieces = np.unique(given.column(ORIGIN).to_numpy() >> units.LINE_BITS)
        first, last = pieces[[0, -1]].tolist()
        paths, start = self.unit.paths, self.unit.first_piece
        is_one_file = first > 0 and paths[first - start] == paths[last - start]
        return np.full(result.num_rows, first << units.LINE_BITS if is_one_file else 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpoolJob(UnitJob):
    """Takes one of a unit's spools through `deduplicate` and the steps after it."""

    spool: duplicates.Spool
    copies: tuple[runs.Run, ...]

    def parts(self) -> Iterator[Part]:
        examples, count = duplicates.read_spool(self.spool, self.copies)
        found, index = Findings(), super()._deduplicating_index() or 0
        self._all_steps()[index : index + 1].count_dropped(count, found.dropped)
        number = (self.spool.number - 1) % (1 << _SPOOL_BITS)
        yield GroupPart(self, number, [(self.unit.name, examples)], self.steps()), self.size
        yield (lambda: (None, None, found)), 0

    def steps(self) -> Steps:
        return self._all_steps()[(super()._deduplicating_index() or 0) + 1 :]

    def _deduplicating_index(self) -> None:
        return None


@dataclasses.dataclass
class GroupPart:
    """A part that another process can do, where Python steps hold up this one's threads."""

    job: UnitJob
    number: int
    group: Group
    steps: Steps | None

    def __call__(self) -> Outcome:
        steps = self.job.steps() if self.steps is None else self.steps
        outcome = self.job.finish_group(steps, self.number, self.group)
        if self.steps is None:
            outcome[-1].observed += self.job.observations()
        return outcome

    @property
    def task(self) -> str:
        """Its name."""
        return self.job.task

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupPart, (self.job, self.number, self.group, None)


def _rows(chunk: Chunk, records: pa.Array, origins: np.ndarray, measured: list[str]) -> pa.Array:
    """The bytes of each example's row in the index, with the lengths of the `measured` features."""
    rows = np.empty(chunk.num_rows, index.row_type(measured))
    rows["bytes"] = np.diff(chunks.text_bytes(records)[1])
    rows["piece"], rows["line"] = np.divmod(origins, 1 << units.LINE_BITS)
    for name in measured:
        rows[index.LENGTH + name] = np.diff(chunk.column(name).offsets.to_numpy())
    return chunks.from_text_bytes(rows.view(np.uint8), np.arange(len(rows) + 1) * rows.itemsize)


def tokenizes_last(task: TaskDescription) -> bool:
    """Whether the tokenizer is the last step before the cache, as source characters need."""
    return any(map(step_kinds.is_tokenizer, task.steps_before_cache[-1:]))


def _finish_steps(
    task: TaskDescription, steps: Steps, chunk: Chunk, seed: int, count: bool, findings: Findings
) -> tuple[Chunk, dict[str, int]]:
    """The chunk as it is cached, and its source characters if they are to be counted."""
    if not tokenizes_last(task):
        return steps.on_chunk(chunk, seed, dropped=findings.dropped), {}
    chunk = steps[:-1].on_chunk(chunk, seed, dropped=findings.dropped)
    # A subclass that applies its own steps leaves only the copies.
    suffix = "" if len(steps) else PRETOKENIZED
    counts = stats.count_source_characters(chunk, task.output_features, suffix) if count else {}
    if chunk.num_rows:
        chunk = steps[-1:].on_chunk(chunk, seed, dropped=findings.dropped)
    return chunk, counts
