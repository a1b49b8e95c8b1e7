"""Writes a whole chunk as TFRecords of `tf.Example`.

Going through protobuf and `TFRecordWriter` one example at a time costs more than half as much
as tokenizing, and holds the GIL. Both formats are only length-prefixed bytes, so here each
prefix is made for all examples at once, and Arrow joins the parts.
"""

import google_crc32c
import numpy as np
import pyarrow as pa

from tasks.cache import features
from tasks.cache.features import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tasks.core import chunks
from tasks.core.chunks import Chunk

# A message for each example, as parts to be joined: the same bytes for all, or a column.
_Parts = list[bytes | pa.Array]


def records(chunk: Chunk) -> pa.Array:
    """Each example as the bytes that a TFRecord file holds for it."""
    entries: _Parts = []
    for name, column in sorted(chunks.columns_of(chunk).items()):
        values, levels = chunks.unnest(column)
        bounds = np.arange(len(column) + 1)
        for level, offsets in enumerate(levels):
            if level:
                entries += _entry(
                    features.lengths_key(name, level - 1), pa.array(np.diff(offsets)), bounds
                )
            bounds = offsets[bounds]
        fixed = [size for size in chunks.shape_of(column.type)[0] if size is not None]
        entries += _entry(name, values, bounds * int(np.prod(fixed)))
    return _framed(chunks.joined(_field(1, entries)))


def _entry(key: str, values: pa.Array, bounds: np.ndarray) -> _Parts:
    """One entry of the map `Features.feature`; `bounds` gives each example's part of `values`."""
    if values.type == chunks.TEXT:
        strings = _field(1, [values])
        is_one_each = (np.diff(bounds) == 1).all()
        feature = _field(
            BYTES_LIST, strings if is_one_each else [chunks.grouped(chunks.joined(strings), bounds)]
        )
    elif pa.types.is_floating(values.type):
        floats = values.to_numpy().astype("<f4", copy=False)
        feature = _field(FLOAT_LIST, _field(1, [chunks.from_text_bytes(floats, bounds * 4)]))
    else:
        varints = _varints(values.to_numpy(zero_copy_only=False), bounds)
        feature = _field(INT64_LIST, _field(1, [varints]))
    name = key.encode()
    size = _each_varint(np.array([len(name)]))[0].as_py()
    return _field(1, [_tag(1) + size + name, *_field(2, feature)])


def _tag(number: int) -> bytes:
    """What a length-prefixed protobuf field starts with."""
    return bytes([number << 3 | 2])


def _field(number: int, parts: _Parts) -> _Parts:
    sizes = sum(
        len(part) if isinstance(part, bytes) else np.diff(chunks.text_bytes(part)[1])
        for part in parts
    )
    return [_tag(number), _each_varint(np.asarray(sizes)), *parts]


def _each_varint(values: np.ndarray) -> pa.Array:
    return _varints(values, np.arange(len(values) + 1))


def _varints(values: np.ndarray, bounds: np.ndarray) -> pa.Array:
    """A string for the values between each pair of bounds."""
    from tasks.cache import varints

    return chunks.from_text_bytes(*varints.encoded(values, bounds))


def _framed(messages: pa.Array) -> pa.Array:
    """A TFRecord is the length, its checksum, the data, and the data's checksum."""
    lengths, which = np.unique(np.diff(chunks.text_bytes(messages)[1]), return_inverse=True)
    lengths = _fixed_width(lengths.astype("<u8"))
    headers = chunks.joined([lengths, _checksums(lengths)])
    return chunks.joined([headers.take(which), messages, _checksums(messages)])


def masked_crcs(strings: list[bytes]) -> np.ndarray:
    """The checksum that a TFRecord has after each of these."""
    crc = np.fromiter(map(google_crc32c.value, strings), np.uint32, len(strings))
    return (((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)).astype("<u4")


def _checksums(column: pa.Array) -> pa.Array:
    return _fixed_width(masked_crcs(column.to_pylist()))


def _fixed_width(numbers: np.ndarray) -> pa.Array:
    return chunks.from_text_bytes(numbers, np.arange(len(numbers) + 1) * numbers.itemsize)
