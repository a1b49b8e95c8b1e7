"""Arithmetic on many ranges of integers at once."""

from collections.abc import Sequence

import numpy as np


def offsets_of(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Where each row starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers from each start on, as many as its count."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def middles(lengths: np.ndarray) -> np.ndarray:
    """How far through the whole, from 0 to 1, the middle of each range lies."""
    return (np.cumsum(lengths) - lengths / 2) / max(1, lengths.sum())
