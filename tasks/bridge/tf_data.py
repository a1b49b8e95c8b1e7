"""Crosses between chunks and tf.data's one example at a time, in both directions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import callbacks, carried_errors, formatted_tensors
from tasks.bridge.tf_private import map_inline, own_seeds
from tasks.bridge.tf_specs import (
    UnchunkableError,
    checked_features,
    dtype_of,
    schema_of,
    shape_is_open,
)
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError

# tf.data batches by count, so this bounds the memory that very long examples take.
_EXAMPLES_PER_BATCH = 256
# Not for parallelism: with many calls queued, a map does not wake a thread for each example.
CALLS_IN_FLIGHT = 128
_SHAPE = "\0shape"

# AutoGraph would parse the source of each of these small functions, to no purpose.
without_autograph = tf.autograph.experimental.do_not_convert


def to_chunks(dataset: tf.data.Dataset) -> Iterator[Chunk]:
    """Reads a dataset of dicts in small chunks."""
    yield from _reader(dataset)()


def _reader(dataset: tf.data.Dataset) -> Callable[[], Iterator[Chunk]]:
    formatted_tensors.check(dataset)
    unshaped = [
        name for name, spec in checked_features(dataset.element_spec).items() if shape_is_open(spec)
    ]

    def flatten(example: dict[str, Any]) -> dict[str, Any]:
        shapes = {name + _SHAPE: tf.shape(example[name]) for name in unshaped}
        return {**example, **{name: tf.reshape(example[name], [-1]) for name in unshaped}, **shapes}

    if unshaped:
        dataset = dataset.map(without_autograph(flatten), num_parallel_calls=CALLS_IN_FLIGHT)
    batches = _batches(dataset)

    def read() -> Iterator[Chunk]:
        with carried_errors.unwrapping():
            for batch in batches:
                columns = {
                    name: _column([part.numpy() for part in parts]) for name, parts in batch.items()
                }
                for name in unshaped:
                    columns[name] = _reshaped(
                        name, columns[name], columns.pop(name + _SHAPE).to_pylist()
                    )
                yield pa.record_batch(columns)

    return read


class Traced:
    """Dataset steps that are traced once, and run on many chunks by one thread at a time."""

    def __init__(
        self, steps: Callable[[tf.data.Dataset], tf.data.Dataset], first: Chunk, seed: int
    ) -> None:
        # A step may read its input more than once, and already while it is applied.
        self._held = held = [first]
        kinds = dtypes_of(first.schema)
        fetch = without_autograph(
            lambda _: tuple(
                callbacks.numpy_function(lambda: arrays_of(held[0]), [], kinds, stateful=True)
            )
        )
        examples = examples_of(tf.data.Dataset.range(1).map(fetch), first.schema)
        with own_seeds(seed, for_unseeded_ops=0) as noise:
            dataset = steps(examples)
        self.repeats_noise = bool(noise)
        self.element_spec = dataset.element_spec
        self._read = _reader(on_own_threads(dataset, in_order=self.repeats_noise))

    def __call__(self, chunk: Chunk) -> list[Chunk]:
        self._held[:] = [chunk]
        try:
            return list(self._read())
        finally:
            self._held.clear()  # TensorFlow may keep `fetch` for good.


def from_chunk(chunk: Chunk) -> tf.data.Dataset:
    """A dataset of one chunk's examples."""
    return examples_of(tf.data.Dataset.from_tensors(tuple(arrays_of(chunk))), chunk.schema)


def from_chunks(read: Callable[[], Iterator[Chunk]], schema: pa.Schema) -> tf.data.Dataset:
    """A dataset of the examples that `read()` yields. It cannot be checkpointed."""
    signature = tuple(tf.TensorSpec(None, dtype) for dtype in dtypes_of(schema))
    source = callbacks.from_generator(
        lambda: (tuple(arrays_of(chunk)) for chunk in read()), signature
    )
    return examples_of(source, schema)


def failing_where(
    dataset: tf.data.Dataset, is_bad: Callable[[Any], tf.Tensor], message: str
) -> tf.data.Dataset:
    """The same dataset, which raises a `TaskcacheError` at its first bad element."""

    def fail() -> bool:
        raise TaskcacheError(message)

    def failure() -> tf.Tensor:
        return tf.reshape(callbacks.numpy_function(fail, [], tf.bool, stateful=True), [])

    return dataset.filter(
        without_autograph(lambda element: tf.cond(is_bad(element), failure, lambda: True))
    )


def ending_in_error(dataset: tf.data.Dataset, message: str) -> tf.data.Dataset:
    """For a dataset that should never end: raises where it would have."""

    def fail(_: np.ndarray) -> bool:
        raise TaskcacheError(message)

    failure = tf.data.Dataset.range(1).filter(
        without_autograph(
            lambda place: tf.reshape(callbacks.numpy_function(fail, [place], tf.bool), [])
        )
    )
    spec = dataset.element_spec
    return dataset.concatenate(
        failure.map(without_autograph(lambda _: tf.experimental.Optional.empty(spec).get_value()))
    )


def map_chunks(
    dataset: tf.data.Dataset,
    function: Callable[[Chunk, int], Chunk],
    seeded: bool,
    result: pa.Schema | None = None,
) -> tf.data.Dataset:
    """Applies `function(chunk, seed)` to a dataset, some hundred examples at a time.

    `result` is the schema of what it returns, if an empty chunk does not tell.
    """
    schema = schema_of(dataset.element_spec)
    result = result or function(chunks.empty(schema), 0).schema

    def apply(
        batch: dict[str, tuple[tf.Tensor, ...]], seed: tf.Tensor | tuple[int, int] = (0, 0)
    ) -> Any:
        def call(seed: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            parts = tf.nest.pack_sequence_as(layout, arrays)
            chunk = pa.record_batch({name: _column(parts[name]) for name in schema.names})
            return arrays_of(chunks.conformed(function(chunk, int(seed)), result))

        layout = tf.nest.map_structure(lambda _: 0, batch)
        return tuple(
            callbacks.numpy_function(call, [seed[0], *tf.nest.flatten(batch)], dtypes_of(result))
        )

    mapper = seqio.map_over_dataset(
        without_autograph(apply), num_seeds=1 if seeded else None, num_parallel_calls=2
    )
    return examples_of(mapper(_batches(dataset)), result)


def _batches(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Batches in which each feature is a tuple: its values, then the offsets of each level."""

    specs = dataset.element_spec
    varying = [
        name
        for name, spec in specs.items()
        if not isinstance(spec, tf.TensorSpec) or None in spec.shape
    ]

    def wrap(example: dict[str, Any]) -> dict[str, Any]:
        """As one row each, since `batch` stacks ragged tensors.

        `ragged_batch` is several times slower.
        """
        for name in varying:
            value = example[name]
            if isinstance(value, tf.RaggedTensor):
                rows = value.nrows()
                value = value.with_row_splits_dtype(tf.int64)
            else:
                rows = tf.shape(value, tf.int64)[0]

            example[name] = tf.RaggedTensor.from_row_splits(
                value, tf.stack([0, tf.cast(rows, tf.int64)]), validate=False
            )
        return example

    def parts(batch: dict[str, Any]) -> dict[str, tuple[tf.Tensor, ...]]:
        return {
            name: (value.flat_values, *value.nested_row_splits[1:]) if name in varying else (value,)
            for name, value in batch.items()
        }

    if varying:
        dataset = dataset.map(without_autograph(wrap), num_parallel_calls=CALLS_IN_FLIGHT)
    return map_inline(dataset.batch(_EXAMPLES_PER_BATCH), parts)


def _column(parts: Sequence[np.ndarray]) -> pa.Array:
    values, *levels = parts
    inner = values.shape[1:]
    if inner and not levels:
        levels, inner = [np.arange(len(values) + 1) * inner[0]], inner[1:]
    flat = pa.array(values.reshape(-1), chunks.TEXT if values.dtype == object else None)
    return chunks.nest(flat, [level.astype(np.int64) for level in levels], inner)


def _reshaped(name: str, flat: pa.Array, shapes: list[list[int]]) -> pa.Array:
    """Restores a feature whose shape TensorFlow knew only at run time."""
    for shape in shapes:
        if (len(shape), shape[1:]) != (len(shapes[0]), shapes[0][1:]):
            raise UnchunkableError(
                f"Feature '{name}' has the shape {shapes[0]} in one example and {shape} in another."
                " Only its first dimension may vary: pad it, or make it a tf.RaggedTensor."
            )
    levels = [offsets_of([shape[0] for shape in shapes])] if shapes[0] else []
    return chunks.nest(flat.flatten(), levels, shapes[0][1:])


def arrays_of(chunk: Chunk) -> list[np.ndarray]:
    """A chunk as it crosses into TensorFlow: each column's values, and then its offsets."""
    arrays = []
    for column in chunk.columns:
        values, levels = chunks.unnest(column)
        arrays += [values.to_numpy(zero_copy_only=False), *levels]
    return arrays


def dtypes_of(schema: pa.Schema) -> list[tf.DType]:
    """The types of `arrays_of` a chunk."""
    dtypes = []
    for field in schema:
        shape, leaf = chunks.shape_of(field.type)
        dtypes += [dtype_of(leaf), *[tf.int64] * shape.count(None)]
    return dtypes


def examples_of(chunk_arrays: tf.data.Dataset, schema: pa.Schema, skip: int = 0) -> tf.data.Dataset:
    """Cuts a dataset of `arrays_of` into examples, without each element's first `skip` parts."""

    def unbatch(*arrays: tf.Tensor) -> tf.data.Dataset:
        remaining = iter(arrays[skip:])
        sliced, whole = {}, {}
        for field in schema:
            shape, _ = chunks.shape_of(field.type)
            inner = [size for size in shape if size is not None]
            values = tf.reshape(next(remaining), [-1, *inner])
            levels = [tf.reshape(next(remaining), [-1]) for _ in range(shape.count(None))]
            if len(levels) > 1:
                sliced[field.name] = tf.RaggedTensor.from_nested_row_splits(
                    values, levels, validate=False
                )
            elif levels:
                whole[field.name] = values
                sliced[field.name] = (levels[0][:-1, None], levels[0][1:, None])
            else:
                sliced[field.name] = values

        def cut(example: dict[str, Any]) -> dict[str, Any]:
            for name, values in whole.items():
                rows = tf.strided_slice(values, *example[name], strides=tf.constant([1], tf.int64))
                rows.set_shape([None, *values.shape[1:]])
                example[name] = rows
            return example

        examples = tf.data.Dataset.from_tensor_slices(sliced)
        return map_inline(examples, cut) if whole else examples

    return chunk_arrays.flat_map(without_autograph(unbatch))


def on_own_threads(dataset: tf.data.Dataset, in_order: bool = False) -> tf.data.Dataset:
    """For a dataset that is read from within another, whose step may hold tf.data's only thread.

    With `in_order`, examples reach each op one after another, and so get the same random numbers.
    """
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1 if in_order else 0  # 0 is one for each core.
    return dataset.with_options(options)
