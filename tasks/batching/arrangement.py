"""Arranges examples by their lengths into packed rows, single rows or batches under a budget.

`lengths` has a row for each example and a column for each feature that takes room.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tasks.core import randomness
from tasks.core.ranges import concatenated_ranges, offsets_of

_MOST_PADDING = 0.045


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """A series of *slots*. A slot is one row, or with a token budget one batch of rows."""

    examples: np.ndarray  # Indexes into the group, slot after slot.
    bounds: np.ndarray  # Where each slot's examples start, and the last one's end.
    widths: np.ndarray  # For each slot and feature, the length of a row.
    heights: np.ndarray  # The rows of each slot.
    is_packed: bool  # Whether a slot's examples share one row.

    def __len__(self) -> int:
        return len(self.heights)

    def select(self, slots: np.ndarray) -> "Arrangement":
        """These slots in this order. An index past the end gives an empty one, like the last."""
        shaped = np.minimum(slots, len(self) - 1)
        counts = np.diff(self.bounds)[shaped] * (slots < len(self))
        bounds = offsets_of(counts)
        places = concatenated_ranges(self.bounds[shaped], counts)
        return Arrangement(
            self.examples[places], bounds, self.widths[shaped], self.heights[shaped], self.is_packed
        )


def one_each(count: int, widths: Sequence[int]) -> Arrangement:
    """A row for each example, in order."""
    return _rows(np.arange(count), np.arange(count + 1), widths, is_packed=False)


def packed(lengths: np.ndarray, widths: Sequence[int]) -> Arrangement:
    """First-fit decreasing. A row keeps its examples in order, and comes where its longest was.

    So rows follow the stream, and those of many short examples do not all come first.
    """
    from tasks.batching import kernels

    capacity = np.array(widths, np.int64)
    ties = lengths.T if len(widths) > 1 else ()
    by_size = np.lexsort((*ties, -(lengths / capacity).max(axis=1)))
    placed = kernels.first_fit(np.ascontiguousarray(lengths[by_size]), capacity)
    # Rows are opened in the order of their numbers.
    longest = by_size[np.diff(np.maximum.accumulate(placed), prepend=-1) > 0]
    is_longest = np.bincount(longest, minlength=len(lengths))
    rows = np.empty(len(lengths), np.int64)
    rows[by_size] = (np.cumsum(is_longest) - 1)[longest][placed]
    return _rows(
        np.argsort(rows, kind="stable"),
        offsets_of(np.bincount(rows)),
        widths,
        is_packed=True,
    )


def budgeted(lengths: np.ndarray, budget: int, seed: int) -> Arrangement:
    """Batches of similar lengths in mixed order, of at most `budget` tokens with padding."""
    from tasks.batching import kernels

    if lengths.shape[1] == 1:
        order = np.argsort(lengths[:, 0], kind="stable")
    else:
        # Bands of the larger feature, each sorted by the other, up and down in turn.
        major = int(lengths.sum(axis=0).argmax())
        band = (np.log(lengths[:, major] + 1) / 0.04).astype(np.int64)
        minor = lengths.sum(axis=1) - lengths[:, major]
        order = np.lexsort((np.where(band % 2, -minor, minor), band))
    ordered = np.ascontiguousarray(lengths[order])
    # Full batches if they have little padding between them; else each is closed before it has much.
    for most_padding in (1.0, _MOST_PADDING):
        bounds = kernels.budget_cuts(ordered, budget, most_padding)
        widths, heights = np.maximum.reduceat(ordered, bounds[:-1]), np.diff(bounds)
        if ordered.sum() >= (1 - _MOST_PADDING) * (widths.sum(axis=1) * heights).sum():
            break
    batches = Arrangement(order, bounds, widths, heights, is_packed=False)
    return batches.select(randomness.permutation(len(batches), seed))


def budgeted_in_few_shapes(
    lengths: np.ndarray, budget: int, longest: Sequence[int], seed: int
) -> Arrangement:
    """Batches whose widths are powers of two, or `longest`, and decide their heights."""
    rounded = np.minimum(2 ** np.ceil(np.log2(np.maximum(lengths, 8))).astype(np.int64), longest)
    shapes, which, counts = np.unique(rounded, axis=0, return_inverse=True, return_counts=True)
    heights = np.maximum(1, budget // shapes.sum(axis=1))
    batches = -(-counts // heights)
    shape = np.repeat(np.arange(len(shapes)), batches)
    starts = (
        offsets_of(counts)[shape]
        + (np.arange(len(shape)) - offsets_of(batches)[shape]) * heights[shape]
    )
    order = np.argsort(which.ravel(), kind="stable")
    result = Arrangement(
        order, np.append(starts, len(lengths)), shapes[shape], heights[shape], is_packed=False
    )
    return result.select(randomness.permutation(len(result), seed))


def _rows(
    examples: np.ndarray, bounds: np.ndarray, widths: Sequence[int], is_packed: bool
) -> Arrangement:
    count = len(bounds) - 1
    return Arrangement(
        examples,
        bounds,
        np.tile(np.array(widths, np.int64), (count, 1)),
        np.ones(count, np.int64),
        is_packed,
    )
