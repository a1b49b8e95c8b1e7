"""A run is a temporary file of records sorted by key, from which any range of keys can be read.

The file starts with a table of (first key, offset) for each part, then holds the parts as Arrow
record batches.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng

from tasks.cache import storage
from tasks.core import chunks
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError

KEY_SPACE = 1 << 63

# Each example has its key, its TFRecord, and its row of the index.
SCHEMA = pa.schema({"key": pa.int64(), "record": chunks.TEXT, "row": chunks.TEXT})
_PART_BYTES = 64 << 10


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's file, and what it holds."""

    path: str
    examples: int
    bytes: int  # Of its records.
    parts: int
    first: int  # Its lowest key, and its highest.
    last: int
    crc32: int
    shift: int = 0  # Added to every key, to number the examples of a split that keeps its order.


def keys_of(table: pa.RecordBatch) -> np.ndarray:
    """The keys of examples of `SCHEMA`."""
    return table.column("key").to_numpy()


def write(path: str, table: pa.RecordBatch) -> Run:
    """Writes examples of `SCHEMA` whose keys are in order."""
    keys = keys_of(table)
    data, offsets = chunks.text_bytes(table.column("record"))
    rows, _ = chunks.text_bytes(table.column("row"))
    crc32 = zlib_ng.crc32(keys.data, zlib_ng.crc32(rows.data, zlib_ng.crc32(data.data)))
    bounds = cuts(offsets, _PART_BYTES)
    parts = [
        table.slice(start, stop - start).serialize()
        for start, stop in zip(bounds, bounds[1:], strict=False)
    ]
    places = offsets_of([part.size for part in parts]) + 16 * len(bounds)
    header = np.stack([np.append(keys[bounds[:-1]], keys[-1]), places], axis=1).astype("<i8")
    with storage.writing(path) as append:
        append(header.tobytes())
        for start in range(0, len(parts), 16):
            append(b"".join(parts[start : start + 16]))
    return Run(path, len(keys), int(offsets[-1]), len(parts), int(keys[0]), int(keys[-1]), crc32)


def cuts(offsets: np.ndarray, size: int) -> np.ndarray:
    """The bounds, with both ends, of groups of records of about `size` bytes."""
    return np.unique(
        np.append(np.searchsorted(offsets, np.arange(0, offsets[-1], size)), len(offsets) - 1)
    )


def overlapping(runs: Sequence[Run], low: int, high: int) -> list[Run]:
    """The runs that may hold keys in `[low, high)`."""
    return [run for run in runs if run.first + run.shift < high and run.last + run.shift >= low]


def merged(runs: Sequence[Run], low: int, high: int) -> pa.RecordBatch:
    """The examples with keys in `[low, high)`, in order. One file is open at a time."""
    parts = [part for run in overlapping(runs, low, high) for part in _read(run, low, high)]
    table = pa.concat_batches([chunks.empty(SCHEMA), *parts])
    del parts
    return table.take(np.argsort(keys_of(table), kind="stable"))


def _read(run: Run, low: int, high: int) -> list[pa.RecordBatch]:
    low, last = low - run.shift, high - 1 - run.shift
    firsts, places = _bytes(run, 0, 16 * (run.parts + 1)).view("<i8").reshape(-1, 2).T
    start = max(0, int(np.searchsorted(firsts[:-1], low, side="left")) - 1)
    stop = int(np.searchsorted(firsts[:-1], last, side="right"))
    data = pa.py_buffer(_bytes(run, int(places[start]), int(places[stop] - places[start])))
    parts = [
        pa.ipc.read_record_batch(message, SCHEMA)
        for message in pa.ipc.MessageReader.open_stream(data)
    ]
    table = pa.Table.from_batches(parts, SCHEMA)
    keys = table.column(0).to_numpy()
    begin, end = np.searchsorted(keys, low, side="left"), np.searchsorted(keys, last, side="right")
    shifted = table.set_column(0, "key", pa.array(keys + run.shift))
    return shifted.slice(begin, end - begin).to_batches()


def _bytes(run: Run, start: int, size: int) -> np.ndarray:
    (data,) = storage.read_ranges(chunks.allocate(size, np.uint8), [(run.path, start, size)])
    if len(data) != size:
        raise TaskcacheError(
            f"{run.path} is shorter than it was written. Run the command with --overwrite."
        )
    return np.asarray(data)
