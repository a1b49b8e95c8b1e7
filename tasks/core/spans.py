"""A column of token sequences that says where its tokens are, and holds none.

A *span* is a source, a start within it, and a length. Steps cut and join spans as they would
tokens, so an order can be planned from lengths alone, and only what a host needs is fetched.
"""

import numpy as np
import pyarrow as pa

from tasks.core.ranges import concatenated_ranges, offsets_of

SOURCE, START, LENGTH = range(3)
_SPAN = pa.binary(24)
TYPE = pa.large_list(_SPAN)


class NeedsTokensError(Exception):
    """A step looks at the tokens themselves."""


def token_source(token: int | np.ndarray) -> int | np.ndarray:
    """The negative source that stands for a given token, repeated. It is its own inverse."""
    return -1 - token


def whole(sources: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """A row for all of each source."""
    table = np.zeros((len(sources), 3), np.int64)
    table[:, SOURCE], table[:, LENGTH] = sources, lengths
    return from_table(table, np.arange(len(sources) + 1))


def from_table(table: np.ndarray, bounds: np.ndarray) -> pa.Array:
    """The reverse of `to_table`."""
    values = pa.Array.from_buffers(_SPAN, len(table), [None, pa.py_buffer(table)])
    return pa.LargeListArray.from_arrays(bounds, values)


def to_table(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All spans, one to a line, and where those of each row start."""
    bounds, values = column.offsets.to_numpy(), column.values
    table = np.frombuffer(values.buffers()[1] or b"", np.int64).reshape(-1, 3)[values.offset :]
    return table[bounds[0] : bounds[-1]], bounds - bounds[0]


def token_offsets(column: pa.Array) -> np.ndarray:
    """Where each row's tokens start among all, and where the last one's end."""
    table, bounds = to_table(column)
    return offsets_of(table[:, LENGTH])[bounds]


def cut(column: pa.Array, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
    """A row for each range of all the column's tokens."""
    table, _ = to_table(column)
    edges = offsets_of(table[:, LENGTH])
    firsts = np.searchsorted(edges, starts, side="right") - 1
    counts = np.where(starts < stops, np.searchsorted(edges, stops) - firsts, 0)
    which = concatenated_ranges(firsts, counts)
    low = np.maximum(edges[which], np.repeat(starts, counts))
    high = np.minimum(edges[which + 1], np.repeat(stops, counts))
    result = table.take(which, axis=0)
    result[:, START] += low - edges[which]
    result[:, LENGTH] = high - low
    return from_table(result, offsets_of(counts))


def appended(column: pa.Array, token: int) -> pa.Array:
    """The column with one more token at the end of each row."""
    return _inserted(column, token, slice(1, None))


def prepended(column: pa.Array, token: int) -> pa.Array:
    """The column with one more token at the start of each row."""
    return _inserted(column, token, slice(-1))


def _inserted(column: pa.Array, token: int, at_bounds: slice) -> pa.Array:
    table, bounds = to_table(column)
    spans = np.append(table, [[token_source(token), 0, 1]], axis=0)
    which = np.insert(np.arange(len(table)), bounds[at_bounds], len(table))
    return from_table(spans.take(which, axis=0), bounds + np.arange(len(bounds)))
