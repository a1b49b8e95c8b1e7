"""The loops that fill in outlines. Importing this imports Numba, so only a running reader does."""

import numpy as np

from tasks.core.compiling import compiled


@compiled
def copy_ranges(
    values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    """Copies each range of `values` to its place in `out`."""
    for item in range(len(starts)):
        source, target = values[starts[item] :], out[places[item] :]
        for index in range(lengths[item]):
            target[index] = source[index]


@compiled
def fill_ranges(
    values: np.ndarray, lengths: np.ndarray, out: np.ndarray, places: np.ndarray
) -> None:
    """Repeats each of `values` from its place in `out` on."""
    for item in range(len(values)):
        out[places[item] : places[item] + lengths[item]] = values[item]
