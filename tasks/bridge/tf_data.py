"""Crosses between chunks and tf.data's one example at a time, in both directions."""

import collections
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import callbacks, carried_errors, formatted_tensors
from tasks.bridge.tf_private import map_inline, reseeding
from tasks.bridge.tf_specs import (
    UnchunkableError,
    checked_features,
    dtype_of,
    schema_of,
    shape_is_open,
)
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError

# tf.data batches by count, so this bounds the memory that very long examples take.
_EXAMPLES_PER_BATCH = 256
# Each call from tf.data into Python takes about a millisecond,
# and a checkpoint holds what it fetched.
_EXAMPLES_PER_CALL, _BYTES_PER_CALL, _TAKES_PER_CALL = 4096, 2 << 20, 8
# Not for parallelism: with many calls queued, a map does not wake a thread for each example.
CALLS_IN_FLIGHT = 128
_SHAPE = "\0shape"

# AutoGraph would parse the source of each of these small functions, to no purpose.
without_autograph = tf.autograph.experimental.do_not_convert


class Stream(Protocol):
    """Chunks in a fixed order, from a place that can be saved."""

    def take(self, limit: int) -> Chunk | None:
        """At least one and at most `limit` examples, or None at the end."""

    def state(self) -> Any:
        """JSON from which a new stream goes on with the next example."""


def drain(stream: Stream) -> Iterator[Chunk]:
    """The rest of a stream."""
    return iter(lambda: stream.take(1 << 62), None)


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
    """Dataset steps that are traced once, and then run on one chunk after another,
    by one thread at a time.
    """

    def __init__(
        self, steps: Callable[[tf.data.Dataset], tf.data.Dataset], first: Chunk, seed: int
    ) -> None:
        # A step may read its input more than once, and already while it is applied.
        self._held = held = [first]
        kinds = _dtypes(first.schema)
        fetch = without_autograph(
            lambda _: tuple(
                callbacks.numpy_function(lambda: _arrays(held[0]), [], kinds, stateful=True)
            )
        )
        examples = _examples(tf.data.Dataset.range(1).map(fetch), first.schema)
        with reseeding(seed) as random_ops:
            dataset = steps(examples)
        self.repeats_noise = bool(random_ops)
        self.element_spec, self._read = dataset.element_spec, _reader(on_own_threads(dataset))

    def __call__(self, chunk: Chunk) -> list[Chunk]:
        self._held[:] = [chunk]
        try:
            return list(self._read())
        finally:
            self._held.clear()  # TensorFlow may keep `fetch` for good.


def from_chunk(chunk: Chunk) -> tf.data.Dataset:
    """A dataset of one chunk's examples."""
    return _examples(tf.data.Dataset.from_tensors(tuple(_arrays(chunk))), chunk.schema)


def from_chunks(read: Callable[[], Iterator[Chunk]], schema: pa.Schema) -> tf.data.Dataset:
    """A dataset of the examples that `read()` yields. It cannot be checkpointed."""
    signature = tuple(tf.TensorSpec(None, dtype) for dtype in _dtypes(schema))
    source = callbacks.from_generator(
        lambda: (tuple(_arrays(chunk)) for chunk in read()), signature
    )
    return _examples(source, schema)


def from_stream(
    open_stream: Callable[[int, Any], Stream], schema: pa.Schema, seed: int | None, reseeds: bool
) -> tf.data.Dataset:
    """A dataset of a stream's examples, which `tf.train.Checkpoint` can save.

    tf.data holds only the stream's state, as a string, and each step is a pure function of it.
    `open_stream(seed, state)` gets None for the start. With `reseeds`, as with `Dataset.shuffle`,
    each pass over the dataset gets a new seed, and `seed` fixes the series. Without, all passes
    are equal: evaluation reads a dataset twice, and pairs the examples.
    """
    # Streams left open by the last steps, so that the next step need not open one again.
    live: collections.OrderedDict[tuple[int, bytes], Stream] = collections.OrderedDict()
    end = [b"null", b"", False, *_arrays(chunks.empty(schema))]

    def step(stream_seed: np.ndarray, state: bytes) -> list[Any]:
        stream = live.pop((int(stream_seed), state), None) or open_stream(
            int(stream_seed), json.loads(state)
        )
        chunk = _take_some(stream)
        if chunk is None:
            return [state, *end[1:]]
        state = json.dumps(stream.state()).encode()
        live[int(stream_seed), state] = stream
        while len(live) > 4:
            live.popitem(last=False)
        return [state, b"", True, *_arrays(chunk.select(schema.names))]

    def step_or_error(stream_seed: np.ndarray, state: bytes) -> list[Any]:
        """Returned and not raised, an error reaches the user without TensorFlow's tracebacks."""
        try:
            return step(stream_seed, state)
        except TaskcacheError as error:
            return [state, carried_errors.text_of(error).encode(errors="replace"), *end[2:]]

    def advance(saved: tuple[tf.Tensor, tf.Tensor], first_seed: tf.Tensor) -> tuple[Any, Any]:
        stream_seed = tf.where(saved[0] < 0, first_seed, saved[0])
        kinds = [tf.string, tf.string, tf.bool, *_dtypes(schema)]
        arguments = [stream_seed, saved[1]]
        state, error, more, *arrays = callbacks.numpy_function(
            step_or_error, arguments, kinds, end=end
        )
        with tf.control_dependencies([tf.raw_ops.Assert(condition=error == "", data=[error])]):
            more = tf.identity(more)
        return (stream_seed, tf.reshape(state, [])), (tf.reshape(more, []), *arrays)

    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=reseeds)
    steps = seeds.scan((tf.constant(-1, tf.int64), "null"), without_autograph(advance)).take_while(
        without_autograph(lambda more, *_: more)
    )
    # Whole chunks are read ahead. The empty buffer keeps tf.data from adding one that
    # hands over each example.
    dataset = _examples(steps.prefetch(1), schema, skip=1).prefetch(0)
    # TensorFlow keeps `step` for the life of the process; it must not keep open files with it.
    weakref.finalize(dataset, live.clear)
    return dataset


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
    dataset: tf.data.Dataset, function: Callable[[Chunk, int], Chunk], seeded: bool
) -> tf.data.Dataset:
    """Applies `function(chunk, seed)` to a dataset, some hundred examples at a time."""
    schema = schema_of(dataset.element_spec)
    result = function(chunks.empty(schema), 0).schema

    def apply(
        batch: dict[str, tuple[tf.Tensor, ...]], seed: tf.Tensor | tuple[int, int] = (0, 0)
    ) -> Any:
        def call(seed: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            parts = tf.nest.pack_sequence_as(layout, arrays)
            chunk = pa.record_batch({name: _column(parts[name]) for name in schema.names})
            return _arrays(function(chunk, int(seed)))

        layout = tf.nest.map_structure(lambda _: 0, batch)
        return tuple(
            callbacks.numpy_function(call, [seed[0], *tf.nest.flatten(batch)], _dtypes(result))
        )

    mapper = seqio.map_over_dataset(
        without_autograph(apply), num_seeds=1 if seeded else None, num_parallel_calls=2
    )
    return _examples(mapper(_batches(dataset)), result)


def _take_some(stream: Stream) -> Chunk | None:
    """One call's worth of examples, however large they are and however the stream cuts them."""
    parts: list[Chunk] = []
    rows, size, wanted = 0, 1, 8
    # A stream that gives little at a time may be slow,
    # and must not hold up its first example for long.
    while (
        len(parts) < _TAKES_PER_CALL
        and wanted > rows // 4
        and (part := stream.take(wanted)) is not None
    ):
        parts.append(part)
        rows, size = rows + part.num_rows, size + part.nbytes
        wanted = min(_EXAMPLES_PER_CALL, rows * _BYTES_PER_CALL // size) - rows
    return chunks.concat(parts) if parts else None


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
    levels = [chunks.offsets_of([shape[0] for shape in shapes])] if shapes[0] else []
    return chunks.nest(flat.flatten(), levels, shapes[0][1:])


def _arrays(chunk: Chunk) -> list[np.ndarray]:
    arrays = []
    for column in chunk.columns:
        values, levels = chunks.unnest(column)
        arrays += [values.to_numpy(zero_copy_only=False), *levels]
    return arrays


def _dtypes(schema: pa.Schema) -> list[tf.DType]:
    dtypes = []
    for field in schema:
        shape, leaf = chunks.shape_of(field.type)
        dtypes += [dtype_of(leaf), *[tf.int64] * shape.count(None)]
    return dtypes


def _examples(chunk_arrays: tf.data.Dataset, schema: pa.Schema, skip: int = 0) -> tf.data.Dataset:
    """Cuts a dataset of `_arrays` into examples,
    ignoring the first `skip` parts of each element.
    """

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


def on_own_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """For a dataset that is read from within another,
    whose step may be holding tf.data's only thread.
    """
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # As many as there are cores.
    return dataset.with_options(options)
