"""A chunk is some thousand examples, held as one Arrow record batch with a column per feature.

Data moves in chunks because Python, tf.data and Beam each cost far more per element than per
byte. A column's type says what the feature is:

    large_binary, or a number or bool      a scalar
    large_list<T>                          a tensor with any first dimension
    large_list<fixed_size_list<T, 3>>      a tensor of shape [None, 3]
    large_list<large_list<T>>              a ragged tensor
    spans.TYPE                             token ids that have not been fetched

A column whose name is not printable is ours, and no feature.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import spans
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError

Chunk: TypeAlias = pa.RecordBatch
TEXT = pa.large_binary()
NOTHING: Chunk = pa.record_batch({})  # No examples, of unknown features.
LOSS_MASK = "loss_mask"  # The feature that says which tokens of `targets` are trained on.


def shape_of(kind: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """One example's shape, with None where lengths vary, and the type of its values."""
    shape: list[int | None] = []
    while pa.types.is_nested(kind):
        shape.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return shape, kind


def is_tokens(kind: pa.DataType) -> bool:
    """Whether each example holds a flat sequence of integers."""
    is_list = pa.types.is_large_list(kind)
    return is_list and (pa.types.is_integer(kind.value_type) or kind == spans.TYPE)


def token_offsets(column: pa.Array) -> np.ndarray:
    """Where each row of a column of lists starts among all its items, and where the last ends."""
    if column.type == spans.TYPE:
        return spans.token_offsets(column)
    offsets = column.offsets.to_numpy()
    return offsets - offsets[0]


def lengths(column: pa.Array) -> np.ndarray:
    """The first dimension of each example in a column of lists."""
    return np.diff(token_offsets(column))


def sizes(chunk: Chunk) -> np.ndarray:
    """About how many tokens each example comes to: its numbers, and a quarter of its text's bytes.

    Orders go by this, and not by `nbytes`, which may change with Arrow's release.
    """
    quarters = np.zeros(chunk.num_rows, np.int64)
    for name, column in columns_of(features_of(chunk)).items():
        if name == LOSS_MASK:
            continue
        if is_tokens(column.type):
            quarters += 4 * lengths(column)
            continue
        values, bounds = flattened(column)
        quarters += np.diff(text_bytes(values)[1][bounds] if values.type == TEXT else 4 * bounds)
    return np.maximum(quarters // 4, 1)


def allocate(count: int, dtype: type[np.generic]) -> np.ndarray:
    """Like `np.empty`, from Arrow's pool, which reuses its pages.

    It is aligned, so TensorFlow needs no copy.
    """
    return np.frombuffer(pa.allocate_buffer(count * np.dtype(dtype).itemsize), dtype)


def unnest(column: pa.Array) -> tuple[pa.Array, list[np.ndarray]]:
    """A column's values in one flat array, and the offsets of each dimension that varies."""
    if column.type == spans.TYPE:
        raise spans.NeedsTokensError
    levels = []
    while pa.types.is_nested(column.type):
        if pa.types.is_large_list(column.type):
            offsets = column.offsets.to_numpy()
            levels.append(offsets - offsets[0])
        column = column.flatten()
    return column, levels


def flattened(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """A column's values in one flat array, and where each example's start."""
    values, levels = unnest(column)
    bounds = np.arange(len(column) + 1)
    for offsets in levels:
        bounds = offsets[bounds]
    return values, bounds * math.prod(filter(None, shape_of(column.type)[0]))


def nest(values: pa.Array, levels: Sequence[np.ndarray], inner: Sequence[int] = ()) -> pa.Array:
    """The reverse of `unnest`; `inner` are the fixed dimensions below the ones that vary."""
    for size in reversed(inner):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    for offsets in reversed(levels):
        values = pa.LargeListArray.from_arrays(offsets, values)
    return values


def rows(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The values and offsets of a column of flat sequences."""
    values, (offsets,) = unnest(column)
    return values.to_numpy(zero_copy_only=False), offsets


def from_rows(values: np.ndarray, offsets: np.ndarray) -> pa.Array:
    """A column of flat sequences."""
    return pa.LargeListArray.from_arrays(offsets, values)


def from_arrays(arrays: Sequence[np.ndarray]) -> pa.Array:
    """A column of int32 tokens, from contiguous arrays of one type.

    Joining bytes is quicker than `np.concatenate`.
    """
    dtype = arrays[0].dtype if arrays else np.int32
    values = np.frombuffer(b"".join(arrays), dtype)  # type: ignore[arg-type]
    return from_rows(values.astype(np.int32, copy=False), offsets_of(list(map(len, arrays))))


def text_bytes(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and offsets of a column of strings, without a copy."""
    if not len(column):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(column) + 1, column.offset * 8)
    return np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def from_text_bytes(data: np.ndarray | pa.Buffer | bytes, offsets: np.ndarray) -> pa.Array:
    """A column of strings, without a copy."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)


def joined(parts: Sequence[bytes | pa.Array]) -> pa.Array:
    """For each example, its strings one after another.

    A part is a column, or the same bytes for all.
    """
    arguments = [
        pa.scalar(part, TEXT) if isinstance(part, bytes) else part for part in [*parts, b""]
    ]
    return pc.binary_join_element_wise(*arguments)


def grouped(column: pa.Array, bounds: np.ndarray) -> pa.Array:
    """Joins the strings between each pair of bounds, without a copy."""
    if not len(column):
        return from_text_bytes(b"", np.zeros_like(bounds))
    _, offsets, data = column.buffers()
    return from_text_bytes(data, np.frombuffer(offsets, np.int64)[bounds + column.offset])


def appended(column: pa.Array, value: int) -> pa.Array:
    """A column of tokens with one more in each row."""
    if column.type == spans.TYPE:
        return spans.appended(column, value)
    return _as_strings(
        column, lambda strings, dtype: joined([strings, dtype.type(value).tobytes()])
    )


def prepended(column: pa.Array, value: int, where: np.ndarray | None = None) -> pa.Array:
    """A column of tokens with one more at the start of each row, or of those that are marked."""
    if column.type == spans.TYPE and where is None:
        return spans.prepended(column, value)
    ids, offsets = rows(column)
    where = np.ones(len(column), bool) if where is None else where
    return from_rows(np.insert(ids, offsets[:-1][where], value), offsets + offsets_of(where))


def starts_with(column: pa.Array, token: int) -> np.ndarray:
    """Whether each row of a column of tokens does."""
    ids, offsets = rows(column)
    starts_so = np.diff(offsets) > 0
    starts_so[starts_so] = ids[offsets[:-1][starts_so]] == token
    return starts_so


def without_first(column: pa.Array, where: np.ndarray) -> pa.Array:
    """A column of tokens in which the marked rows have lost their first."""
    ids, offsets = rows(column)
    return from_rows(np.delete(ids, offsets[:-1][where]), offsets - offsets_of(where))


def filled_like(column: pa.Array, value: int) -> pa.Array:
    """A column with the lengths of a column of tokens, and one value throughout."""
    if column.type == spans.TYPE:
        return spans.whole(np.full(len(column), spans.token_source(value)), lengths(column))
    offsets = token_offsets(column)
    return from_rows(np.full(offsets[-1], value, np.int32), offsets)


def heads(column: pa.Array, counts: np.ndarray) -> pa.Array:
    """A column of lists with the first `counts[i]` items of each."""
    if column.type == spans.TYPE:
        starts = token_offsets(column)[:-1]
        return spans.cut(column, starts, starts + counts)
    runs = np.stack([counts, lengths(column) - counts], axis=1).ravel()
    is_head = np.tile([True, False], len(counts))
    if not is_tokens(column.type):
        return pa.LargeListArray.from_arrays(
            offsets_of(counts), column.flatten().filter(np.repeat(is_head, runs))
        )
    halves = pa.LargeListArray.from_arrays(offsets_of(runs), column.flatten())
    return _as_strings(halves, lambda strings, _: strings.filter(is_head))


def without_last(column: pa.Array, token: int) -> pa.Array:
    """A column of tokens in which the rows that ended with `token` have lost that one."""
    ids, offsets = rows(column)
    ends_so = np.diff(offsets) > 0
    ends_so[ends_so] = ids[offsets[1:][ends_so] - 1] == token
    return heads(column, np.diff(offsets) - ends_so) if ends_so.any() else column


def recut(column: pa.Array, offsets: np.ndarray) -> pa.Array:
    """All tokens of a column, one after another, cut into rows at these offsets."""
    if column.type == spans.TYPE:
        return spans.cut(column, offsets[:-1], offsets[1:])
    return from_rows(rows(column)[0], offsets)


def take(chunk: Chunk, indexes: np.ndarray) -> Chunk:
    """`chunk.take`, several times faster on tokens."""
    columns = [take_from_column(column, indexes) for column in chunk.columns]
    return pa.record_batch(columns, schema=chunk.schema)


def take_from_column(column: pa.Array, indexes: np.ndarray) -> pa.Array:
    """`take` for one column."""
    if len(indexes) >= 16 and is_tokens(column.type) and column.type != spans.TYPE:
        return _as_strings(column, lambda strings, _: strings.take(indexes))
    return column.take(indexes)


def _as_strings(column: pa.Array, edit: Callable[[pa.Array, np.dtype], pa.Array]) -> pa.Array:
    """Edits the bytes of a column of tokens.

    Arrow copies a string whole, and a list value by value.
    """
    values, offsets = rows(column)
    data, offsets = text_bytes(
        edit(from_text_bytes(values, offsets * values.itemsize), values.dtype)
    )
    return from_rows(data.view(values.dtype), offsets // values.itemsize)


def count_per_row(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """How many of each row's values are marked. Fast when few are."""
    return np.diff(np.searchsorted(np.flatnonzero(mask), offsets))


def columns_of(chunk: Chunk) -> dict[str, pa.Array]:
    """The chunk's columns by name."""
    return dict(zip(chunk.schema.names, chunk.columns, strict=True))


def features_of(chunk: Chunk) -> Chunk:
    """The chunk without the columns that are ours."""
    return chunk.select([name for name in chunk.schema.names if name.isprintable()])


def with_columns(chunk: Chunk, columns: Mapping[str, pa.Array]) -> Chunk:
    """The chunk with some columns replaced or added."""
    return pa.record_batch({**columns_of(chunk), **columns})


def empty(schema: pa.Schema) -> Chunk:
    """A chunk of no examples. Running steps on it tells what they return."""
    return pa.RecordBatch.from_pylist([], schema)


def concat(parts: Sequence[Chunk]) -> Chunk:
    """One chunk from one or more of the same schema."""
    try:
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    except pa.ArrowInvalid as error:
        raise TaskcacheError(
            "Examples differ in their features, or in a shape beyond its first dimension. Pad such"
            f" a feature, or make it a tf.RaggedTensor. {error}"
        ) from None


def conformed(chunk: Chunk, schema: pa.Schema) -> Chunk:
    """The chunk's features in the schema's order. Raises unless it has them, with their types."""
    own = chunk.schema
    if any(field.name not in own.names or own.field(field.name) != field for field in schema):
        shown = [{field.name: str(field.type) for field in each} for each in (schema, own)]
        raise TaskcacheError(f"Some examples have the features {shown[0]}, and others {shown[1]}.")
    return chunk.select(schema.names)


def groups(parts: Iterable[Chunk], size: int) -> Iterator[list[Chunk]]:
    """Consecutive chunks in groups of `size` bytes or just over; the last may hold less."""
    group: list[Chunk] = []
    held = 0
    for part in parts:
        if not part.num_rows:
            continue
        group.append(part)
        held += part.nbytes
        if held >= size:
            yield group
            group, held = [], 0
    if group:
        yield group


def resized(parts: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """The same examples in chunks of about `size` bytes: small ones joined, large ones cut."""
    for group in groups(parts, size):
        chunk = concat(group)
        step = -(-chunk.num_rows // max(1, chunk.nbytes // size))
        yield from (chunk.slice(start, step) for start in range(0, chunk.num_rows, step))


def is_utf8(texts: pa.Array) -> bool:
    """Whether every string of a column is UTF-8."""
    try:
        texts.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
