"""Pass two: merges ranges of keys into shards, in levels that keep each job's inputs few."""

import bisect
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from zlib_ng import zlib_ng

from cache_tool.building import runs
from cache_tool.building.jobs import Job, Part
from cache_tool.building.runs import Run
from tasks.cache import storage
from tasks.core import chunks

# A lane is a list of runs whose keys ascend from one to the next.
# A job reads from at most this many lanes.
FAN_IN = 128
# The records that a job holds at a time.
SLICE_BYTES = 16 << 20

_SMALL_SHARD_BYTES, _SMALL_SHARDS, _SHARD_BYTES = 8 << 20, 64, 256 << 20
_BLOCK_BYTES, _BLOCKS_PER_SHARD = 256 << 10, 256
_SMALLEST_BLOCK_BYTES = 4 << 10
# An appended segment has a block for about this many bytes of the earlier ones.
_SPREAD_BYTES = 1 << 20

Lane = list[Run]


def shard_count(size: int, fewest: int, most: int) -> int:
    """Shards are small while there are few, since seqio shuffles and divides by file."""
    count = max(
        min(-(-size // _SMALL_SHARD_BYTES), _SMALL_SHARDS), -(-size // _SHARD_BYTES), fewest, 1
    )
    return min(count, most) if most > 0 else count


def block_bytes(shard_size: int, segment_size: int, earlier_size: int) -> int:
    """The size of a segment's blocks. An appended one has small ones, to reach every window."""
    usual = max(_BLOCK_BYTES, shard_size // _BLOCKS_PER_SHARD)
    if not earlier_size:
        return usual
    return min(usual, max(_SMALLEST_BLOCK_BYTES, _SPREAD_BYTES * segment_size // earlier_size))


def even_bounds(low: int, high: int, count: int) -> list[int]:
    """Cuts `[low, high)` into `count` ranges."""
    return [low + (high - low) * index // count for index in range(count + 1)]


def within(lanes: Sequence[Lane], low: int, high: int) -> tuple[Run, ...]:
    """The runs that may hold keys in `[low, high)`."""
    found: list[Run] = []
    for lane in lanes:
        start = bisect.bisect_left(lane, low, key=lambda run: run.last + run.shift)
        found += lane[start : bisect.bisect_left(lane, high, key=lambda run: run.first + run.shift)]
    return tuple(found)


@dataclasses.dataclass(frozen=True)
class MergeJob(Job):
    """Merges a range of keys into one run.

    The result is that run, or None if the range is empty.
    """

    sources: tuple[Run, ...]
    low: int
    high: int

    def parts(self) -> Iterator[Part]:
        yield self._merge, self.size

    def _merge(self) -> Any:
        table = runs.merged(self.sources, self.low, self.high)
        if not table.num_rows:
            return None
        return dataclasses.astuple(runs.write(self.path + ".run", table))


def merge_jobs(lanes: Sequence[Lane], folder: str) -> list[list[MergeJob]]:
    """For each lane of the next level, the jobs that write its runs."""
    groups = even_bounds(0, len(lanes), -(-len(lanes) // FAN_IN))
    jobs = []
    for number, (start, stop) in enumerate(itertools.pairwise(groups)):
        size = sum(run.bytes for lane in lanes[start:stop] for run in lane)
        bounds = even_bounds(0, runs.KEY_SPACE, count := -(-size // SLICE_BYTES))
        jobs.append(
            [
                MergeJob(
                    f"{folder}/{number}-{index}",
                    size // count,
                    within(lanes[start:stop], low, high),
                    low,
                    high,
                )
                for index, (low, high) in enumerate(itertools.pairwise(bounds))
            ]
        )
    return jobs


@dataclasses.dataclass(frozen=True)
class ShardJob(Job):
    """Writes a range of keys as a shard.

    The result lists its blocks, with the fields of `index.BLOCK` that follow the shard.
    """

    sources: tuple[Run, ...]
    low: int
    high: int
    block_bytes: int
    shard: str
    rows: str  # The file of its examples' rows.

    def parts(self) -> Iterator[Part]:
        yield self._write, self.size

    def _write(self) -> list[tuple[int, ...]]:
        blocks: list[tuple[int, ...]] = []
        written = 0
        scratch = os.path.dirname(self.path)
        slices = max(1, -(-self.size // SLICE_BYTES))
        with (
            storage.writing(self.shard, scratch) as append_records,
            storage.writing(self.rows, scratch) as append_rows,
        ):
            for low, high in itertools.pairwise(even_bounds(self.low, self.high, slices)):
                table = runs.merged(self.sources, low, high)
                data, offsets = chunks.text_bytes(table.column("record"))
                rows, row_offsets = chunks.text_bytes(table.column("row"))
                append_records(data.data)
                append_rows(rows.data)
                for start, stop in itertools.pairwise(
                    runs.cuts(offsets, self.block_bytes).tolist()
                ):
                    block = data[offsets[start] : offsets[stop]].data
                    block_rows = rows[row_offsets[start] : row_offsets[stop]].data
                    checksums = zlib_ng.crc32(block), zlib_ng.crc32(block_rows)
                    blocks.append((written, len(block), stop - start, *checksums))
                    written += len(block)
        return blocks
