"""Pads examples of any shape into dense arrays, for a loader without a feature converter."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tasks.batching.arrangement import Arrangement
from tasks.batching.datasets import concatenated
from tasks.batching.model_features import TASK_IDS, Slicer
from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk

# With no converter: true for the rows that hold an example.
IS_EXAMPLE = "is_example"


def padded(
    chunk: Chunk, height: int, widths: Mapping[str, int], with_lengths: bool
) -> dict[str, np.ndarray]:
    """`height` rows of each feature.

    A dimension is as long as `widths` says, or else as its longest.

    With `with_lengths`, NAME_lengths holds a feature's first lengths, NAME_lengths_1 those of its
    next dimension that varies, and so on.
    """
    arrays = {IS_EXAMPLE: np.arange(height) < chunk.num_rows} if with_lengths else {}
    for name, column in chunks.columns_of(chunk).items():
        flat, levels = chunks.unnest(column)
        inner = [size for size in chunks.shape_of(column.type)[0] if size is not None]
        is_value = np.arange(height) < chunk.num_rows
        for level, offsets in enumerate(levels):
            lengths = np.zeros(is_value.shape, np.int32)
            lengths[is_value] = np.diff(offsets)
            if with_lengths:
                arrays[f"{name}_lengths" + (f"_{level}" if level else "")] = lengths
            width = max(int(lengths.max(initial=0)), 0 if level else widths.get(name, 0))
            is_value = np.arange(width, dtype=np.int32) < lengths[..., None]
        values = flat.to_numpy(zero_copy_only=False).reshape(-1, *inner)
        arrays[name] = np.full(
            [*is_value.shape, *inner], b"" if flat.type == chunks.TEXT else 0, values.dtype
        )
        arrays[name][is_value] = values
    return arrays


class PaddedFeatures:
    """Takes the place of `ModelFeatures` where examples are delivered as they are.

    `limits` are the features that are padded to a fixed length, and count towards a token budget.
    """

    pack = False

    def __init__(self, limits: Mapping[str, int], with_lengths: bool) -> None:
        self._limits, self._with_lengths = limits, with_lengths
        self.widths = list(limits.values())

    def lengths(self, group: Chunk) -> np.ndarray:
        """For each example, the first length of each feature in `limits`."""
        columns = [chunks.lengths(group.column(name)) for name in self._limits]
        return np.array(columns, np.int64).reshape(len(columns), group.num_rows).T

    def build(
        self, group: Chunk, arrangement: Arrangement, task_ids: np.ndarray | None = None
    ) -> Slicer:
        """Each batch is padded when it is asked for, since its shape depends on its examples."""
        ordered = chunks.take(group, arrangement.examples)
        # A converter's rows have one shape, which a batch of only empty rows must have too.
        columns = {} if self._with_lengths else chunks.columns_of(group)
        lists = {name: each for name, each in columns.items() if pa.types.is_nested(each.type)}
        longest = {
            name: int(column.value_lengths().to_numpy().max()) for name, column in lists.items()
        }

        def slicer(start: int, stop: int) -> dict[str, np.ndarray]:
            examples = ordered.slice(
                arrangement.bounds[start], arrangement.bounds[stop] - arrangement.bounds[start]
            )
            widths = longest | dict(
                zip(self._limits, arrangement.widths[start].tolist(), strict=True)
            )
            if "targets" in widths:
                widths.setdefault(LOSS_MASK, widths["targets"])
            height = int(arrangement.heights[start:stop].sum())
            arrays = padded(examples, height, widths, self._with_lengths)
            if task_ids is not None:
                own = arrangement.examples[arrangement.bounds[start] : arrangement.bounds[stop]]
                arrays[TASK_IDS] = _for_each_target(task_ids[own], arrays)
            return arrays

        return slicer


def _for_each_target(task_ids: np.ndarray, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    height, width = arrays["targets"].shape[:2]
    is_token = np.arange(width) < arrays["targets_lengths"][:, None]
    return np.where(is_token, np.resize(task_ids, (height, 1)), -1).astype(np.int32)


def joined_rows(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """One batch from the rows of several groups, each of which padded to its own longest."""
    if len(parts) == 1:
        return parts[0]
    return {
        name: _stacked([part[name] for part in parts], -(name == TASK_IDS)) for name in parts[0]
    }


def _stacked(parts: list[np.ndarray], filler: int) -> np.ndarray:
    if len({part.shape[1:] for part in parts}) == 1:
        return concatenated(parts)
    shape = np.max([part.shape for part in parts], axis=0)
    result = np.full(
        [sum(map(len, parts)), *shape[1:]],
        b"" if parts[0].dtype == object else filler,
        parts[0].dtype,
    )
    row = 0
    for part in parts:
        result[(slice(row, row + len(part)), *map(slice, part.shape[1:]))] = part
        row += len(part)
    return result
