"""The order in which release 0.1.0 read the blocks of a cache."""

import numpy as np

from tasks.core import randomness
from tasks.core.ranges import offsets_of
from tasks.core.runs import Runs

_WINDOW_BYTES, _BYTES_PER_BUFFERED_EXAMPLE = 2 << 20, 32 << 10


def unread(blocks: Runs, part: list[int], seed: int | None, epoch: int, done: int) -> Runs:
    """The range `part` of the examples in an epoch's order, without the first `done` blocks."""
    own = blocks.between(*part)
    order = np.arange(len(own.counts))
    if seed is not None:
        order = randomness.permutation(len(order), seed, epoch, "blocks")
    return own.select(order[done:])


def window_at(
    blocks: np.ndarray, part: list[int], seed: int | None, epoch: int, buffer: int, window: int
) -> tuple[int, int]:
    """How many blocks came before a window, and how many examples it had."""
    starts, total_bytes = offsets_of(blocks["examples"]), int(blocks["bytes"].sum())
    order = unread(Runs(starts[:-1], np.diff(starts)), part, seed, epoch, 0)
    per_example = min(total_bytes // int(starts[-1]), _BYTES_PER_BUFFERED_EXAMPLE)
    sizes = blocks["bytes"][np.searchsorted(starts, order.firsts, side="right") - 1]
    window_of = offsets_of(sizes)[:-1] // max(_WINDOW_BYTES, buffer * per_example)
    bounds = np.append(np.flatnonzero(np.diff(window_of, prepend=-1)), len(sizes))
    first, stop = bounds[np.minimum([window, window + 1], len(bounds) - 1)].tolist()
    return first, int(order.counts[first:stop].sum())
