"""Hands batches that were made in Python to tf.data."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tasks.bridge import callbacks
from tasks.bridge.tf_data import without_autograph
from tasks.core import chunks

Batch = dict[str, np.ndarray]

# Each call from tf.data into Python takes about a millisecond, so it fetches this much.
_BYTES_PER_CALL = 4 << 20
_BATCHES_PER_CALL = 256


def concatenated(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, with numbers in the memory of `chunks.allocate`."""
    if parts[0].dtype == object:
        return np.concatenate(parts)
    out = chunks.allocate(sum(part.size for part in parts), parts[0].dtype.type)
    return np.concatenate(parts, out=out.reshape(sum(map(len, parts)), *parts[0].shape[1:]))


def from_batches(
    read: Callable[[], Iterable[Batch]], signature: Mapping[str, tf.TensorSpec], batch_bytes: int
) -> tf.data.Dataset:
    """A dataset of the batches that `read()` yields, each of about `batch_bytes`."""
    count = min(_BYTES_PER_CALL // max(1, batch_bytes), _BATCHES_PER_CALL)
    if count < 4:  # Stacking these would cost more than it saves.
        return callbacks.from_generator(read, signature).prefetch(2)

    def stacks() -> Iterator[Batch]:
        for _, alike in itertools.groupby(read(), _shapes):
            while some := list(itertools.islice(alike, count)):
                yield {
                    name: concatenated([batch[name][None] for batch in some]) for name in signature
                }

    stacked = {
        name: tf.TensorSpec([None, *spec.shape], spec.dtype) for name, spec in signature.items()
    }
    dataset = callbacks.from_generator(stacks, stacked).prefetch(1)
    # Unlike `unbatch`, this hands out views.
    return dataset.flat_map(without_autograph(tf.data.Dataset.from_tensor_slices)).prefetch(0)


def from_lists(read: Callable[[], Iterator[list[Any]]], element_spec: Any) -> tf.data.Dataset:
    """The lists of examples that `read()` yields, stacked as `Dataset.ragged_batch` would."""

    def batched(spec: tf.TensorSpec | tf.RaggedTensorSpec) -> tf.TypeSpec:
        if isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined():
            return tf.TensorSpec([None, *spec.shape], spec.dtype)
        return tf.RaggedTensorSpec([None] * (spec.shape.rank + 1), spec.dtype, spec.shape.rank)

    def stack(spec: tf.TypeSpec, *values: Any) -> Any:
        if isinstance(spec, tf.TensorSpec):
            # A bare string would lose its last NULs.
            return np.array(values, object) if isinstance(values[0], bytes) else np.stack(values)
        if spec.ragged_rank == 1:
            return tf.RaggedTensor.from_row_lengths(
                np.concatenate(values), list(map(len, values)), validate=False
            )
        rows = [
            v if isinstance(v, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(v) for v in values
        ]
        flat = tf.ragged.stack(rows)
        inner = flat.flat_values
        if inner.shape.rank <= 1:
            return flat
        ragged = tf.RaggedTensor.from_tensor(inner, ragged_rank=inner.shape.rank - 1)
        return flat.with_flat_values(ragged)

    signature = tf.nest.map_structure(batched, element_spec)
    return callbacks.from_generator(
        lambda: (tf.nest.map_structure(stack, signature, *batch) for batch in read()), signature
    )


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape for array in batch.values()]
