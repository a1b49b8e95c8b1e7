"""Writes protobuf's varints. Importing this imports Numba, so only a running build does."""

import numpy as np

from tasks.core import chunks
from tasks.core.compiling import compiled

_MOST_BYTES = 10


def encoded(values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all values, and where those between each pair of bounds start."""
    # One type of array for each width, since each is compiled anew.
    values = values.astype(np.int32 if values.dtype == np.int32 else np.int64, copy=False).view()
    values.flags.writeable = False
    is_small = not len(values) or 0 <= values.min() <= values.max() < 1 << 21
    data = chunks.allocate(len(values) * (3 if is_small else _MOST_BYTES) + 3, np.uint8)
    offsets = _write(values, np.array(bounds, np.int64), data)
    return data[: offsets[-1]], offsets


@compiled
def _write(values: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Seven bits to a byte, low bits first, with the top bit set on all but the last byte."""
    offsets = np.zeros(len(bounds), np.int64)
    one, two, seven, more = np.uint64(1), np.uint64(2), np.uint64(7), np.uint64(0x80)
    at = np.uint64(0)  # Unsigned, which spares Numba the check for a negative index.
    for row in range(len(bounds) - 1):
        for value in values[bounds[row] : bounds[row + 1]]:
            rest = np.uint64(np.int64(value))
            while rest >> np.uint64(21):
                out[at] = rest | more
                rest, at = rest >> seven, at + one
            # Without a branch, which the lengths of token ids would mispredict.
            second, third = rest >> seven, rest >> seven >> seven
            has_second, has_third = np.uint64(second > 0), np.uint64(third > 0)
            out[at] = (rest & ~more) | (has_second << seven)
            out[at + one] = (second & ~more) | (has_third << seven)
            out[at + two] = third
            at += one + has_second + has_third
        offsets[row + 1] = at
    return offsets
