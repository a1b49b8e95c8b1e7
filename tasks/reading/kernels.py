"""The loop that fills in outlines. Importing this imports Numba, so only a running reader does."""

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
