"""Examples that say which of their tokens are trained on.

Their ids are complete: no step adds a BOS or EOS to them, or cuts them within an answer.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import seqio

from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors.steps import chunk_step

# If a chunk has these columns, the steps that trim add to them: the tokens that were cut, and the
# conversations that were shortened and dropped. An example also counts its dropped neighbours.
LOSSES = TRIMMED, SHORTENED, DROPPED = "\0trimmed", "\0shortened", "\0dropped"


@dataclasses.dataclass(frozen=True)
@stable_name("LossMask")
class LossMask(seqio.ContinuousFeature):
    """The feature `loss_mask`: for each id of `targets`, 1 if it is trained on, and else 0."""


def has_mask(features: Mapping[str, seqio.Feature]) -> bool:
    """Whether these output features include one."""
    return isinstance(features.get(LOSS_MASK), LossMask)


def losses_of(chunk: Chunk) -> np.ndarray:
    """For each example, its `LOSSES`; zeros if they were not counted."""
    if TRIMMED not in chunk.schema.names:
        return np.zeros((chunk.num_rows, len(LOSSES)), np.int64)
    return np.column_stack([chunk.column(name).to_numpy() for name in LOSSES])


@chunk_step
@stable_name("fit_turns")
def fit_turns(chunk: Chunk, sequence_length: Mapping[str, int] | None = None) -> Chunk:
    """Cuts an example that is too long after its last answer that fits, or drops it."""
    if not {"targets", LOSS_MASK} <= set(chunk.schema.names):
        raise TaskcacheError(f"A step has dropped 'targets' or '{LOSS_MASK}'.")
    mask, offsets = chunks.rows(chunk.column(LOSS_MASK))
    if not np.array_equal(offsets, chunks.token_offsets(chunk.column("targets"))):
        raise TaskcacheError(f"An example's '{LOSS_MASK}' and 'targets' differ in length.")
    if mask.min(initial=0) < 0 or mask.max(initial=0) > 1:
        raise TaskcacheError(f"'{LOSS_MASK}' must hold only 0 and 1.")
    lengths, length = np.diff(offsets), (sequence_length or {}).get("targets")
    if length is None or lengths.max(initial=0) <= length:
        return chunk
    answer_ends = np.append(0, np.flatnonzero(mask[:-1] > mask[1:]) + 1)
    last = answer_ends[np.searchsorted(answer_ends, offsets[:-1] + length, side="right") - 1]
    kept = np.where(lengths > length, np.maximum(last - offsets[:-1], 0), lengths)
    is_dropped = (kept == 0) & (lengths > 0)
    changed = {name: chunks.heads(chunk.column(name), kept) for name in ("targets", LOSS_MASK)}
    if TRIMMED in chunk.schema.names and not is_dropped.all():
        stays = np.flatnonzero(~is_dropped)
        counter = stays[np.minimum(np.searchsorted(stays, np.arange(len(kept))), len(stays) - 1)]
        losses = lengths - kept, (kept < lengths) & ~is_dropped, is_dropped
        for name, loss in zip(LOSSES, losses, strict=True):
            added = np.bincount(counter, loss, len(kept)).astype(np.int64)
            changed[name] = pa.array(chunk.column(name).to_numpy() + added)
    return chunks.take(chunks.with_columns(chunk, changed), np.flatnonzero(~is_dropped))
