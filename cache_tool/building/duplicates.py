"""Finds the later copies among a split's examples with two sorts, and so in bounded memory.

The steps before `deduplicate` write their examples to *spools*, and a run of their hashes. Sorting
those by hash tells the copies, and sorting the copies by spool tells each spool which to drop.
"""

import dataclasses
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cache_tool.building import pass_two, runs
from cache_tool.building.jobs import Job, Part, Stage
from cache_tool.building.pass_two import Lane
from cache_tool.building.runs import Run
from cache_tool.building.workspace import UNFINISHED, Workspace
from tasks.cache import layout, storage
from tasks.cache.manifest import Hashes, id_of
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.preprocessors import cleaning

# With its key, which is the rest of the hash. Spools are numbered in the source's order, from 1.
# An example of an earlier build has the spool 0.
_ENTRY = np.dtype([("low", "<u8"), ("spool", "<u8"), ("row", "<u4")])


@dataclasses.dataclass(frozen=True)
class Spool:
    """A temporary file of examples."""

    path: str
    number: int
    bytes: int


def write_spool(path: str, number: int, examples: Chunk, features: Any) -> tuple[Spool, Run]:
    """Also writes the run of their hashes."""
    hashes = cleaning.hashes(examples, features)
    entries = np.empty(examples.num_rows, _ENTRY)
    entries["low"], entries["spool"], entries["row"] = hashes["low"], number, range(len(entries))
    parts = examples.schema.serialize(), examples.serialize()
    with storage.writing(f"{path}.spool") as append:
        for part in parts:
            append(part)
    spool = Spool(f"{path}.spool", number, sum(part.size for part in parts))
    return spool, _write(f"{path}.hashes", hashes["high"], entries)


def read_spool(spool: Spool, copies: Sequence[Run]) -> tuple[Chunk, int]:
    """A spool's examples without its copies, and how many those were."""
    ranges = [(spool.path, 0, spool.bytes)]
    (data,) = storage.read_ranges(chunks.allocate(spool.bytes, np.uint8), ranges)
    examples, key = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch(), key_of(spool)
    entries = _entries(runs.merged(copies, key, key + 1))
    rows = entries["row"][entries["spool"] == spool.number]
    if len(rows):
        examples = chunks.take(examples, np.delete(np.arange(len(examples)), rows))
    return examples, len(rows)


def key_of(spool: Spool) -> int:
    """That of its copies in their runs."""
    return int(randomness.scramble(np.array([spool.number], np.uint64))[0]) >> 1


@dataclasses.dataclass(frozen=True)
class CopiesJob(Job):
    """For a range of hashes. The result is a run of copies and one of first ones, or Nones."""

    sources: tuple[Run, ...]
    low: int
    high: int
    firsts_path: str

    def parts(self) -> Iterator[Part]:
        yield self._find, self.size

    def _find(self) -> Any:
        table = runs.merged(self.sources, self.low, self.high)
        keys, entries = runs.keys_of(table), _entries(table)
        order = np.lexsort((entries["row"], entries["spool"], entries["low"], keys))
        keys, entries = keys[order], entries[order]
        is_copy = np.zeros(len(keys), bool)
        is_copy[1:] = (keys[1:] == keys[:-1]) & (entries["low"][1:] == entries["low"][:-1])
        copies, is_new = entries[is_copy], ~is_copy & (entries["spool"] > 0)
        firsts = entries[is_new]
        firsts["spool"] = firsts["row"] = 0
        written = [
            len(copies)
            and _write(f"{self.path}.copies", randomness.scramble(copies["spool"]), copies),
            len(firsts)
            and _write(self.firsts_path, keys[is_new].astype(np.uint64) << np.uint64(1), firsts),
        ]
        return [dataclasses.astuple(run) if run else None for run in written]


def stages(
    hashed: list[Run], earlier: list[Hashes], workspace: Workspace, work: str
) -> Generator[Stage, None, tuple[list[Lane], Hashes]]:
    """Returns the lanes of copies, and the hashes of the others, which the build keeps."""
    id = id_of([[each.id for each in earlier], [(run.bytes, run.crc32) for run in hashed]])
    workspace.mark(UNFINISHED, layout.SEGMENTS, id)
    lanes = [[run] for run in hashed]
    for each in earlier:
        folder = layout.segment_folder(workspace.task_folder, each.id)
        lanes.append([Run(os.path.join(folder, name), *rest) for name, *rest in each.runs])
    lanes = yield from _in_few_lanes(lanes, f"{work}-by-hash")
    jobs = _copies_jobs(lanes, work, layout.segment_folder(workspace.task_folder, id))
    yield Stage("finding copies", list(jobs))
    copies, firsts = zip(*Job.results(jobs), strict=True)
    lanes = yield from _in_few_lanes([[Run(*run)] for run in copies if run], f"{work}-by-spool")
    kept = [[os.path.basename(path), *rest] for path, *rest in filter(None, firsts)]
    return lanes, Hashes(id, kept)


def _in_few_lanes(lanes: list[Lane], folder: str) -> Generator[Stage, None, list[Lane]]:
    """Merges until one job can read from all."""
    levels = itertools.count()
    while len(lanes) > pass_two.FAN_IN:
        jobs = pass_two.merge_jobs(lanes, f"{folder}-{next(levels)}")
        yield Stage("merging", [job for lane in jobs for job in lane])
        lanes = [[Run(*run) for run in Job.results(lane) if run] for lane in jobs]
    return lanes


def _copies_jobs(lanes: Sequence[Lane], work: str, kept: str) -> list[CopiesJob]:
    """The runs of first ones go to the folder `kept`, for later appends."""
    size = sum(run.bytes for lane in lanes for run in lane)
    count = -(-size // (pass_two.SLICE_BYTES // 2))
    bounds = pass_two.even_bounds(0, runs.KEY_SPACE, count)
    return [
        CopiesJob(
            path=f"{work}/{number}",
            size=size // count,
            sources=pass_two.within(lanes, low, high),
            low=low,
            high=high,
            firsts_path=os.path.join(kept, f"hashes-{number:05}"),
        )
        for number, (low, high) in enumerate(zip(bounds, bounds[1:], strict=False))
    ]


def _write(path: str, hashes: np.ndarray, entries: np.ndarray) -> Run:
    keys = (hashes >> np.uint64(1)).astype(np.int64)
    order, bounds = np.argsort(keys, kind="stable"), np.arange(len(keys) + 1)
    records = chunks.from_text_bytes(entries[order].view(np.uint8), bounds * _ENTRY.itemsize)
    columns = [keys[order], records, chunks.from_text_bytes(b"", 0 * bounds)]
    return runs.write(path, pa.record_batch(columns, schema=runs.SCHEMA))


def _entries(table: Chunk) -> np.ndarray:
    return chunks.text_bytes(table.column("record"))[0].view(_ENTRY)
