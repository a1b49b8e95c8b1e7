"""Parses serialized `tf.Example`s into a chunk."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tasks.cache import features
from tasks.cache.features import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of


@dataclasses.dataclass(frozen=True)
class Messages:
    """Serialized examples, each a span of one array of bytes."""

    data: np.ndarray
    spans: np.ndarray

    @classmethod
    def of_records(cls, data: np.ndarray, count: int) -> Self:
        """From TFRecords whose checksum has been checked."""
        from tasks.cache import wire

        return cls(data, wire.record_spans(data, count))

    @classmethod
    def of_list(cls, messages: Sequence[bytes]) -> Self:
        """From a string for each example."""
        offsets = offsets_of(list(map(len, messages)))
        return cls(
            np.frombuffer(bytearray().join(messages), np.uint8),
            np.stack([offsets[:-1], offsets[1:]], axis=1),
        )

    def __getitem__(self, which: np.ndarray) -> "Messages":
        return Messages(self.data, self.spans.take(which, axis=0))


class Parser:
    """Parses the features that a split's info file describes, all but those in `without`."""

    def __init__(
        self,
        info: Mapping[str, Any],
        mismatch: Callable[[str], Exception],
        without: Collection[str] = (),
    ) -> None:
        """`mismatch` makes the error for a feature that the records do not hold as described."""
        stored = {
            field.name: field
            for field in features.schema_of(info)
            if _public(field.name) not in without
        }
        self.schema = pa.schema([field.with_name(_public(name)) for name, field in stored.items()])
        self._kinds = {name: chunks.shape_of(field.type)[1] for name, field in stored.items()}
        self._shapes = {
            name: features.dimensions(info["features"][name]["shape"]) for name in stored
        }
        self._mismatch = mismatch

    def __call__(self, messages: Messages) -> Chunk:
        from tasks.cache import wire

        columns = []
        for name in self._kinds:
            try:
                columns.append(self._column(name, messages))
            except wire.MalformedError:
                raise self._mismatch(name) from None
        return pa.record_batch(columns, schema=self.schema)

    def _column(self, name: str, messages: Messages) -> pa.Array:
        flat, bounds = _values(messages, name, self._kinds[name])
        varying, inner = self._shapes[name]
        if not varying:
            if (np.diff(bounds) != 1).any():
                raise self._mismatch(name)
            return flat
        # From the innermost dimension outwards; `bounds` counts each example's items at that depth.
        levels: list[np.ndarray] = []
        bounds = bounds // int(np.prod(inner))
        level = varying[1:].count(None)
        for size in reversed(varying[1:]):
            if size is None:
                level -= 1
                lengths, bounds = _values(messages, features.lengths_key(name, level), pa.int64())
                levels.insert(0, offsets_of(lengths.to_numpy()))
            else:
                bounds = bounds // size
                levels.insert(0, np.arange(bounds[-1] + 1) * size)
        return chunks.nest(flat, [bounds, *levels], inner)


def _values(messages: Messages, key: str, leaf: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """All values stored under a key, and where each example's start."""
    from tasks.cache import wire

    kind = {chunks.TEXT: BYTES_LIST, pa.float32(): FLOAT_LIST}.get(leaf, INT64_LIST)
    spans, bounds = wire.feature_spans(
        messages.data, messages.spans, np.frombuffer(key.encode(), np.uint8), kind
    )
    offsets = offsets_of(spans[:, 1] - spans[:, 0])
    if kind == INT64_LIST:
        numbers = chunks.allocate(offsets[-1], np.int64 if leaf == pa.int64() else np.int32)
        offsets = wire.decode_varints(messages.data, spans, numbers)
        return pa.array(numbers[: offsets[-1]].astype(leaf.to_pandas_dtype(), copy=False)), offsets[
            bounds
        ]
    data = chunks.allocate(offsets[-1], np.uint8)
    wire.copy_bytes(messages.data, spans, data)
    if kind == BYTES_LIST:
        return chunks.from_text_bytes(data, offsets), bounds
    if (offsets % 4).any():
        raise wire.MalformedError
    return pa.array(data.view("<f4")), offsets[bounds] // 4


def _public(name: str) -> str:
    """seqio reads its oldest caches' `_plaintext` as `_pretokenized`."""
    return (
        name.removesuffix("_plaintext") + "_pretokenized" if name.endswith("_plaintext") else name
    )
