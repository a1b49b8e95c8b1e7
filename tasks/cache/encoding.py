"""Writes a whole chunk as TFRecords of `tf.Example`.

Going through protobuf and `TFRecordWriter` one example at a time costs more than half as much
as tokenizing, and holds the GIL. Both formats are only length-prefixed bytes, so here each
prefix is made for all examples at once, and Arrow joins the parts.
"""

import functools

import google_crc32c
import numpy as np
import pyarrow as pa

from tasks.cache import features
from tasks.cache.features import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of

_TABLE_BITS = 18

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
        varints = _varints(values.to_numpy(zero_copy_only=False))
        feature = _field(INT64_LIST, _field(1, [chunks.grouped(varints, bounds)]))
    name = key.encode()
    return _field(
        1, [_tag(1) + _varints(np.array([len(name)]))[0].as_py() + name, *_field(2, feature)]
    )


def _tag(number: int) -> bytes:
    """What a length-prefixed protobuf field starts with."""
    return bytes([number << 3 | 2])


def _field(number: int, parts: _Parts) -> _Parts:
    sizes = sum(
        len(part) if isinstance(part, bytes) else np.diff(chunks.text_bytes(part)[1])
        for part in parts
    )
    return [_tag(number), _varints(np.asarray(sizes)), *parts]


def _varints(values: np.ndarray) -> pa.Array:
    if (
        values.dtype == bool
        or not len(values)
        or values.min() < 0
        or values.max() >= 1 << _TABLE_BITS
    ):
        return _any_varints(values)
    # Token ids. Each is written as a whole word, whose unused end the next one overwrites.
    words = _small_varints().take(values)
    offsets = offsets_of(words.view(np.uint8)[3::4])
    data = np.empty(offsets[-1] + 3, np.uint8)
    np.ndarray(offsets[-1], "<u4", data, strides=1)[offsets[:-1]] = words
    return chunks.from_text_bytes(data, offsets)


@functools.cache
def _small_varints() -> np.ndarray:
    """For each small number, a word of its bytes, with their count in the last."""
    numbers = np.arange(1 << _TABLE_BITS, dtype="<u4")
    digits = numbers & 0x7F | (numbers << 1) & 0x7F00 | (numbers << 2) & 0x7F0000
    return (
        digits
        + np.uint32(1 << 24)
        + (numbers >> 7 > 0) * np.uint32(0x1000080)
        + (numbers >> 14 > 0) * np.uint32(0x1008000)
    )


def _any_varints(values: np.ndarray) -> pa.Array:
    """Seven bits to a byte, low bits first, with the top bit set on all but the last byte."""
    unsigned = values.astype(np.int64).view(np.uint64)
    width = max(1, -(-int(unsigned.max(initial=0)).bit_length() // 7))
    digits = np.empty((len(values), width), np.uint8)
    used = np.ones((len(values), width), bool)
    for place in range(width):
        rest = unsigned >> np.uint64(7 * place)
        digits[:, place] = (rest & np.uint64(0x7F)) | (rest > 0x7F) * np.uint64(0x80)
        used[:, place] = (rest > 0) | (place == 0)
    return chunks.from_text_bytes(digits[used], offsets_of(used.sum(axis=1)))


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
