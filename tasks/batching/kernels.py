"""The loops that NumPy cannot express. Importing this imports Numba, so only batching does, when it runs."""

import numba
import numpy as np

_compiled = numba.njit(cache=True, nogil=True)


@_compiled
def first_fit(lengths: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """Puts each example, in order, in the first row with room for all its features, and returns the rows."""
    count, features = lengths.shape
    free = np.empty((count, features), np.int64)
    rows = np.empty(count, np.int64)
    used = 0
    for example in range(count):
        row = 0
        # The rows that had no room for the last example have none for one at least as long.
        if example and _fits(lengths[example - 1], lengths[example]):
            row = rows[example - 1]
        while row < used and not _fits(lengths[example], free[row]):
            row += 1
        if row == used:
            free[row] = capacity
            used += 1
        for feature in range(features):
            free[row, feature] -= lengths[example, feature]
        rows[example] = row
    return rows


@numba.njit(cache=True, nogil=True, inline="always")
def _fits(lengths: np.ndarray, room: np.ndarray) -> bool:
    for feature in range(len(lengths)):  # noqa: SIM110
        if lengths[feature] > room[feature]:
            return False
    return True


@_compiled
def budget_cuts(lengths: np.ndarray, budget: int, most_padding: float) -> np.ndarray:
    """Where padded batches start, and the last ends. Each is as large as the budget and the share of padding allow."""
    count, features = lengths.shape
    cuts = [0]
    longest = np.zeros(features, np.int64)
    real = 0
    for example in range(count):
        width = own = 0
        for feature in range(features):
            width += max(longest[feature], lengths[example, feature])
            own += lengths[example, feature]
        size = (example - cuts[-1] + 1) * max(width, 1)
        if example > cuts[-1] and (size > budget or real + own < (1 - most_padding) * size):
            cuts.append(example)
            longest[:] = 0
            real = 0
        for feature in range(features):
            longest[feature] = max(longest[feature], lengths[example, feature])
        real += own
    cuts.append(count)
    return np.array(cuts)


@_compiled
def copy_rows(
    values: np.ndarray, sources: np.ndarray, lengths: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    """Copies `lengths[i]` values from `sources[i]` to `places[i]`."""
    for example in range(len(places)):
        source, target = values[sources[example] :], out[places[example] :]
        for index in range(lengths[example]):
            target[index] = source[index]


@_compiled
def fill_rows(firsts: np.ndarray, step: int, lengths: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """Writes `lengths[i]` numbers at `places[i]`, which start at `firsts[i]` and grow by `step`."""
    for example in range(len(places)):
        first, target = firsts[example], out[places[example] :]
        for index in range(lengths[example]):
            target[index] = first + step * index
