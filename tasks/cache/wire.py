"""Walks the bytes of TFRecords and `tf.Example`s.

Importing this imports Numba, so only a running reader does.

TensorFlow's parser takes several times as long: it wants a string for each record, and widens each
id to 64 bits. A *span* here is a start and an end in one array of bytes, so records are shuffled
without a copy.
"""

import numpy as np

from tasks.core.compiling import compiled

_HEADER_BYTES, _FOOTER_BYTES = 12, 4


class MalformedError(Exception):
    """The bytes are not what they should be."""


@compiled
def record_spans(data: np.ndarray, count: int) -> np.ndarray:
    """The span of the message in each of `count` TFRecords."""
    spans = np.empty((count, 2), np.int64)
    at = 0
    for record in range(count):
        room, size = len(data) - at - _HEADER_BYTES - _FOOTER_BYTES, 0
        for place in range(8 if room >= 0 else 0):
            size |= int(data[at + place]) << 8 * place
        if not 0 <= size <= room:
            raise MalformedError
        spans[record, 0], spans[record, 1] = at + _HEADER_BYTES, at + _HEADER_BYTES + size
        at += _HEADER_BYTES + size + _FOOTER_BYTES
    return spans


@compiled
def _field(data: np.ndarray, at: int, end: int, number: int) -> tuple[int, int]:
    """The span of the value of the protobuf field at `at`.

    In `tf.Example` each starts with a tag and a length.
    """
    size = 0
    if at < end and data[at] == number << 3 | 2:
        for place in range(at + 1, min(end, at + 6)):
            size |= int(data[place] & 127) << 7 * (place - at - 1)
            if data[place] < 128:
                if place + size >= end:
                    break
                return place + 1, place + 1 + size
    raise MalformedError


@compiled
def feature_spans(
    data: np.ndarray, messages: np.ndarray, key: np.ndarray, kind: int
) -> tuple[np.ndarray, np.ndarray]:
    """The spans of a feature's strings or numbers, and where those of each message start.

    `kind` is the field of `tf.train.Feature` that must hold them.
    """
    first, second = np.int64(1), np.int64(2)  # Numba would compile `_field` anew for each literal.
    lists = np.zeros((len(messages), 2), np.int64)
    bounds = np.zeros(len(messages) + 1, np.int64)
    for message in range(len(messages)):
        at = end = messages[message, 1]
        if messages[message, 0] < end:
            at, stop = _field(data, messages[message, 0], end, first)
            if stop != end:
                raise MalformedError
        while at < end:
            entry, at = _field(data, at, end, first)
            name, value = _field(data, entry, at, first)
            start, stop = _field(data, value, at, second)
            is_wanted = value - name == len(key) and start < stop
            for place in range(len(key) if is_wanted else 0):
                is_wanted &= data[name + place] == key[place]
            if is_wanted:
                lists[message, 0], lists[message, 1] = _field(data, start, stop, kind)
            if stop != at or (is_wanted and lists[message, 1] != stop):
                raise MalformedError
        at, count = lists[message, 0], 0
        while at < lists[message, 1]:
            at, count = _field(data, at, lists[message, 1], first)[1], count + 1
        bounds[message + 1] = bounds[message] + count
    spans = np.empty((bounds[-1], 2), np.int64)
    for message in range(len(messages)):
        at = lists[message, 0]
        for item in range(bounds[message], bounds[message + 1]):
            spans[item, 0], at = _field(data, at, lists[message, 1], first)
            spans[item, 1] = at
    return spans, bounds


@compiled
def copy_bytes(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    """Writes the spans one after another."""
    at = 0
    for item in range(len(spans)):
        source, target = data[spans[item, 0] : spans[item, 1]], out[at:]
        for place in range(len(source)):
            target[place] = source[place]
        at += len(source)


@compiled
def decode_varints(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Writes the numbers in the spans, and returns where each span's start.

    `out` needs room for one per byte.
    """
    offsets = np.zeros(len(spans) + 1, np.int64)
    one, count = np.uint64(1), np.uint64(0)
    for item in range(len(spans)):
        value = shift = np.uint64(0)
        # Without a branch, since the lengths of ids cannot be predicted.
        for byte in data[spans[item, 0] : spans[item, 1]]:
            value |= np.uint64(byte & 127) << (shift & np.uint64(63))
            out[count] = value
            goes_on = np.uint64(byte >> 7)
            count += one - goes_on
            value &= -goes_on
            shift = (shift + np.uint64(7)) & -goes_on
        if shift:
            raise MalformedError
        offsets[item + 1] = count
    return offsets
