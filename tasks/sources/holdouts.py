"""Cuts splits from the training files, by a hash of each example's content."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError, suggestion


def key_features(holdout_key: str | Sequence[str] | None, schema: pa.Schema) -> list[str]:
    """Those of an example's features that are hashed."""
    names = schema.names
    asked = [holdout_key] if isinstance(holdout_key, str) else holdout_key or []
    for name in asked:
        if name not in names:
            hint = suggestion(name, names)
            raise TaskcacheError(f"holdout_key names '{name}', and the features are {names}.{hint}")
    # An id or a date would put copies of one text on both sides.
    usual = [name for name in ("inputs", "targets") if name in names]
    is_a_label = usual == ["targets"] and pa.types.is_integer(schema.field("targets").type)
    return sorted(asked or (names if is_a_label or not usual else usual))


def hash_ranges(
    holdout: Mapping[str, float] | None, globs: Mapping[str, Any]
) -> dict[str, tuple[float, float]]:
    """The part of [0, 1) that each split takes of the training files."""
    if not holdout:
        return {}
    if not isinstance(holdout, Mapping) or not all(
        isinstance(part, float) and part > 0 for part in holdout.values()
    ):
        raise TaskcacheError(
            f"holdout must map splits to fractions, as {{'validation': 0.01}}, but is {holdout!r}."
        )
    if sum(holdout.values()) >= 1:
        raise TaskcacheError(f"holdout={holdout} leaves nothing for training.")
    if "train" not in globs or set(holdout) & set(globs):
        raise TaskcacheError(
            f"holdout={holdout} must name new splits, to be cut from 'train'; `files` has"
            f" {list(globs)}."
        )
    # Sorted, so that the order in which they are written does not move examples between splits.
    names = sorted(holdout, reverse=True)
    bounds = [0.0, *np.cumsum([holdout[name] for name in names]).tolist(), 1.0]
    return dict(zip([*names, "train"], zip(bounds, bounds[1:], strict=False), strict=True))


def hash_places(chunk: Chunk) -> np.ndarray:
    """Each example's place in [0, 1), by its content alone: copies fall on the same side."""

    def mix(hashes: np.ndarray, name: str) -> np.ndarray:
        values = chunk.column(name).to_pylist()
        is_text = chunk.schema.field(name).type == chunks.TEXT
        texts = values if is_text else [repr(value).encode() for value in values]
        return randomness.scramble(
            hashes + np.fromiter(map(zlib.crc32, texts), np.uint64, len(values))
        )

    hashes = functools.reduce(mix, sorted(chunk.schema.names), np.ones(chunk.num_rows, np.uint64))
    return (hashes >> np.uint64(11)) / 2.0**53
