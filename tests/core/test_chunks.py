"""The row-wise shortcuts on chunks, against Python's lists."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tasks.core import chunks

ROWS = st.lists(st.lists(st.integers(-100, 100), max_size=5), min_size=2, max_size=40)
TYPES = st.sampled_from([pa.int8(), pa.int32(), pa.int64()])


@given(ROWS, TYPES)
def test_appended(rows, kind):
    result = chunks.appended(pa.array(rows, pa.large_list(kind)).slice(1), 7)
    assert result == pa.array([[*row, 7] for row in rows[1:]], pa.large_list(kind))


@given(ROWS, TYPES, st.lists(st.integers(0, 99), min_size=14, max_size=30))
def test_take(rows, kind, places):
    chunk = pa.record_batch(
        {"ids": pa.array(rows, pa.large_list(kind)), "number": range(len(rows))}
    ).slice(1)
    indexes = np.array(places) % chunk.num_rows
    assert chunks.take(chunk, indexes).to_pylist() == [
        {"ids": rows[i + 1], "number": i + 1} for i in indexes
    ]


@given(ROWS, TYPES | st.just(pa.float32()), st.integers(0, 4))
def test_heads(rows, kind, length):
    column = pa.array(rows, pa.large_list(kind)).slice(1)
    result = chunks.heads(column, np.minimum(column.value_lengths().to_numpy(), length))
    expected = pa.array([row[:length] for row in rows[1:]], pa.large_list(kind))
    assert result == expected
    assert (
        result.nbytes == expected.nbytes
    )  # A mixture's rates, and so its saved states, depend on it.
