"""Where a segment's examples are, how long they are, and where they came from.

A reader holds the table of blocks. Each example's row is in a file beside its shard, and is read
by the block.
"""

import dataclasses
import functools
import io
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from tasks.core.ranges import offsets_of

# A block is a run of whole records in one shard: the unit that is read, checked and shuffled.
BLOCK = np.dtype(
    [
        ("shard", "<u4"),
        ("offset", "<u8"),
        ("bytes", "<u4"),
        ("examples", "<u4"),
        ("crc32", "<u4"),
        ("rows_crc32", "<u4"),
    ]
)
LENGTH = "lengths:"


def row_type(features: Iterable[str]) -> np.dtype:
    """An example's row: the size of its record, its origin, and its length in each feature.

    `piece` counts from 1 in the segment's list of pieces, and `line` within that piece. 0 means
    that it is not known.
    """
    names = ["bytes", "piece", "line", *(LENGTH + name for name in sorted(features))]
    return np.dtype([(name, "<u4") for name in names])


@dataclasses.dataclass(frozen=True)
class Index:
    """The blocks of a segment or a split, and a histogram of its examples' lengths."""

    blocks: np.ndarray  # Of BLOCK.
    lengths: dict[str, np.ndarray]  # By feature: rows of (length in ids, examples of that length).

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """For each block, how many examples of its shard come before it."""
        before, shards = offsets_of(self.blocks["examples"])[:-1], self.blocks["shard"]
        return before - before[np.searchsorted(shards, shards)]

    def to_bytes(self) -> bytes:
        """The content of the index's file."""
        file = io.BytesIO()
        histograms = {LENGTH + name: self.lengths[name] for name in sorted(self.lengths)}
        np.savez(file, allow_pickle=False, blocks=self.blocks, **histograms)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The reverse of `to_bytes`."""
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        blocks = arrays.pop("blocks")
        return cls(blocks, {name.removeprefix(LENGTH): array for name, array in arrays.items()})


def joined(indexes: Sequence[Index], shard_counts: Sequence[int]) -> Index:
    """The index of a split, from those of its segments. Shards are numbered through all."""
    blocks = np.concatenate([index.blocks for index in indexes])
    first_shards = np.cumsum([0, *shard_counts[:-1]], dtype=np.uint32)
    blocks["shard"] += np.repeat(first_shards, [len(index.blocks) for index in indexes])
    lengths = {
        name: _summed(np.concatenate([index.lengths[name] for index in indexes]))
        for name in indexes[0].lengths
    }
    return Index(blocks, lengths)


def _summed(histogram: np.ndarray) -> np.ndarray:
    lengths, which = np.unique(histogram[:, 0], return_inverse=True)
    counts = np.bincount(which, histogram[:, 1]).astype(np.int64)
    return np.stack([lengths, counts], axis=1)
