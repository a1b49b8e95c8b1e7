"""Parses TFRecords of `tf.Example` into a chunk."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tasks import chunks
from tasks.cache import features
from tasks.chunks import Chunk

_LENGTH = struct.Struct("<Q").unpack_from
_STORED_AS = {"string": tf.string, "float32": tf.float32}


def messages(block: bytes) -> list[bytes]:
    """The data of each record in a block whose checksum has been checked."""
    found = []
    at = 0
    while at < len(block):
        start = at + 12
        at = start + _LENGTH(block, at)[0]
        found.append(block[start:at])
        at += 4
    return found


class Parser:
    """Parses the features that a split's info file describes, all but those in `without`."""

    def __init__(self, info: Mapping[str, Any], without: Sequence[str] = ()) -> None:
        stored = {field.name: field for field in features.schema_of(info) if _public(field.name) not in without}
        self.schema = pa.schema([field.with_name(_public(name)) for name, field in stored.items()])
        self._shapes = {name: features.dimensions(info["features"][name]["shape"]) for name in stored}
        self._types = {name: _STORED_AS.get(info["features"][name]["dtype"], tf.int64) for name in stored}
        for name, (varying, _) in self._shapes.items():
            self._types |= {features.lengths_key(name, level): tf.int64 for level in range(varying[1:].count(None))}

    def __call__(self, serialized: Sequence[bytes] | np.ndarray) -> Chunk:
        # The raw op, because `tf.io.parse_example` spends a millisecond on wrapping its results.
        parsed = tf.raw_ops.ParseExampleV2(
            serialized=tf.constant(serialized, tf.string),
            names=[],
            sparse_keys=[],
            dense_keys=[],
            ragged_keys=list(self._types),
            dense_defaults=[],
            num_sparse=0,
            sparse_types=[],
            ragged_value_types=list(self._types.values()),
            ragged_split_types=[tf.int64] * len(self._types),
            dense_shapes=[],
        )
        lists = {
            key: (np.asarray(values), np.asarray(bounds))
            for key, values, bounds in zip(self._types, parsed.ragged_values, parsed.ragged_row_splits, strict=True)
        }
        columns = [self._column(name, field.type, lists) for name, field in zip(self._shapes, self.schema, strict=True)]
        return pa.record_batch(columns, schema=self.schema)

    def _column(self, name: str, kind: pa.DataType, lists: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> pa.Array:
        values, bounds = lists[name]
        leaf = chunks.shape_of(kind)[1]
        flat = pa.array(values if leaf == chunks.TEXT else values.astype(leaf.to_pandas_dtype(), copy=False), leaf)
        varying, inner = self._shapes[name]
        if not varying:
            return flat
        # From the innermost dimension outwards; `bounds` counts each example's items at that depth.
        levels: list[np.ndarray] = []
        bounds = bounds // int(np.prod(inner))
        level = varying[1:].count(None)
        for size in reversed(varying[1:]):
            if size is None:
                level -= 1
                lengths, bounds = lists[features.lengths_key(name, level)]
                levels.insert(0, chunks.offsets_of(lengths))
            else:
                bounds = bounds // size
                levels.insert(0, np.arange(bounds[-1] + 1) * size)
        return chunks.nest(flat, [bounds, *levels], inner)


def _public(name: str) -> str:
    """seqio reads its oldest caches' `_plaintext` as `_pretokenized`."""
    return name.removesuffix("_plaintext") + "_pretokenized" if name.endswith("_plaintext") else name
