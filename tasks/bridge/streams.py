"""Makes a dataset of a stream of chunks, so that `tf.train.Checkpoint` can save its iterators."""

import collections
import json
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tasks.bridge import callbacks, carried_errors, tf_data, tf_private
from tasks.bridge.tf_data import without_autograph
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError

_VERSION = 2
_MOST_OPEN_STREAMS = 4


class Stream(Protocol):
    """Chunks in a fixed order, from a place that can be saved."""

    def read(self) -> Chunk | None:
        """The next chunk, or None at the end."""

    def state(self) -> Any:
        """JSON from which a new stream goes on with the next chunk."""


def to_dataset(
    open_stream: Callable[[int, Any], Stream], schema: pa.Schema, seed: int | None, reseeds: bool
) -> tf.data.Dataset:
    """A dataset of a stream's examples.

    tf.data holds only the stream's state, as a string, and each step is a pure function of it.
    `open_stream(seed, state)` gets None for the start. With `reseeds`, as with `Dataset.shuffle`,
    each pass over the dataset gets a new seed, and `seed` fixes the series. Without, all passes
    are equal: evaluation reads a dataset twice, and pairs the examples.
    """
    # Streams left open by the last steps, so that the next step need not open one again.
    live: collections.OrderedDict[tuple[int, bytes], Stream] = collections.OrderedDict()
    end = [b"null", b"", False, *tf_data.arrays_of(chunks.empty(schema))]

    def step(stream_seed: int, state: bytes) -> list[Any]:
        stream = live.pop((stream_seed, state), None) or open_stream(stream_seed, _parsed(state))
        chunk = stream.read()
        if chunk is None:
            return [state, *end[1:]]
        state = json.dumps({"version": _VERSION, "state": stream.state()}).encode()
        live[stream_seed, state] = stream
        while len(live) > _MOST_OPEN_STREAMS:
            live.popitem(last=False)
        return [state, b"", True, *tf_data.arrays_of(chunks.conformed(chunk, schema))]

    def step_or_error(stream_seed: np.ndarray, state: bytes) -> list[Any]:
        """Returned and not raised, an error reaches the user without TensorFlow's tracebacks."""
        try:
            return step(int(stream_seed), state)
        except TaskcacheError as error:
            return [state, carried_errors.text_of(error).encode(errors="replace"), *end[2:]]

    def advance(saved: tuple[tf.Tensor, tf.Tensor], first_seed: tf.Tensor) -> tuple[Any, Any]:
        stream_seed = tf.where(saved[0] < 0, first_seed, saved[0])
        kinds = [tf.string, tf.string, tf.bool, *tf_data.dtypes_of(schema)]
        arguments = [stream_seed, saved[1]]
        state, error, more, *arrays = callbacks.numpy_function(
            step_or_error, arguments, kinds, end=end
        )
        with tf.control_dependencies([tf.raw_ops.Assert(condition=error == "", data=[error])]):
            more = tf.identity(more)
        return (stream_seed, tf.reshape(state, [])), (tf.reshape(more, []), *arrays)

    with tf_private.own_seeds():
        seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=reseeds)
    steps = seeds.scan((tf.constant(-1, tf.int64), "null"), without_autograph(advance))
    steps = steps.take_while(without_autograph(lambda more, *_: more))
    # Whole chunks are read ahead. The empty buffer keeps tf.data from adding one that
    # hands over each example.
    dataset = tf_data.examples_of(steps.prefetch(1), schema, skip=1).prefetch(0)
    # TensorFlow keeps `step` for the life of the process; it must not keep open files with it.
    weakref.finalize(dataset, live.clear)
    return dataset


def _parsed(state: bytes) -> Any:
    saved = json.loads(state)
    if saved is None:
        return None
    if not isinstance(saved, dict) or saved.get("version") != _VERSION:
        raise TaskcacheError(
            "This iterator's checkpoint is from a release of taskcache that read in another order.",
            remedy="Restore the model without the iterator, and give get_dataset a new seed.",
        )
    return saved["state"]
