"""Builds the features of seqio's three main converters for a whole group at once.

Every mask comes from lengths. seqio's come from ids, and are wrong where id 0 is a token.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import seqio

from tasks import chunks, seqio_private
from tasks.batching.arrangement import Arrangement
from tasks.chunks import Chunk
from tasks.errors import TaskcacheError

# The arrays of slots `start` to `stop`, each with a first axis of rows.
Slicer = Callable[[int, int], dict[str, np.ndarray]]

_SEQUENCES: dict[type, dict[str, tuple[str, ...]]] = {
    seqio.LMFeatureConverter: {"decoder": ("targets",)},
    seqio.PrefixLMFeatureConverter: {"decoder": ("inputs", "targets")},
    seqio.EncDecFeatureConverter: {"encoder": ("inputs",), "decoder": ("targets",)},
}


@dataclasses.dataclass(frozen=True)
class ModelFeatures:
    """A converter's work, on chunks."""

    sequences: dict[str, tuple[str, ...]]  # The task features that are joined into each of the model's sequences.
    limits: Mapping[str, int]
    pack: bool
    bos_id: int
    loss_on_targets_only: bool
    checks_lengths: bool

    @classmethod
    def of(cls, converter: seqio.FeatureConverter, limits: Mapping[str, int]) -> "ModelFeatures | None":
        """None for a converter that must run in tf.data. A subclass may do anything, so it is one."""
        settings = seqio_private.converter_settings(converter)
        if type(converter) not in _SEQUENCES or settings["passthrough_features"]:
            return None
        if set(limits) != set(converter.TASK_FEATURES):
            raise TaskcacheError(
                f"{type(converter).__name__} needs the lengths of {sorted(converter.TASK_FEATURES)}, and got"
                f" {sorted(limits)}."
            )
        on_targets = settings.get("loss_on_targets_only", False)
        sequences = _SEQUENCES[type(converter)]
        return cls(sequences, limits, converter.pack, converter.bos_id, on_targets, settings["apply_length_check"])

    @property
    def widths(self) -> list[int]:
        """The length of each sequence."""
        return [sum(self.limits[name] for name in names) for names in self.sequences.values()]

    def lengths(self, group: Chunk) -> np.ndarray:
        """For each example, the room that it takes in each sequence."""
        return np.stack(
            [sum(self._lengths(group, name) for name in names) for names in self.sequences.values()], axis=1
        )

    def build(self, group: Chunk, arrangement: Arrangement) -> Slicer:
        """Lays the examples out. Each feature is one flat array, of which a batch is a view."""
        built = [self._sequence(group, arrangement, index, *item) for index, item in enumerate(self.sequences.items())]

        def slicer(start: int, stop: int) -> dict[str, np.ndarray]:
            height = int(arrangement.heights[start:stop].sum())
            return {
                name: flat[bounds[start] : bounds[stop]].reshape(height, int(arrangement.widths[start, index]))
                for index, (bounds, arrays) in enumerate(built)
                for name, flat in arrays.items()
            }

        return slicer

    def _lengths(self, group: Chunk, name: str) -> np.ndarray:
        if name not in group.schema.names or group.schema.field(name).type != pa.large_list(pa.int32()):
            present = [name for name in group.schema.names if name.isprintable()]
            raise TaskcacheError(
                f"The feature converter needs '{name}' as a sequence of int32; examples have {present}."
            )
        lengths = np.diff(group.column(name).offsets.to_numpy())
        if self.checks_lengths and lengths.max() > self.limits[name]:
            raise TaskcacheError(
                f"An example's '{name}' has {lengths.max()} tokens, over its length of {self.limits[name]}."
            )
        return np.minimum(lengths, self.limits[name])

    def _sequence(
        self, group: Chunk, arrangement: Arrangement, index: int, side: str, names: tuple[str, ...]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        from tasks.batching import kernels

        widths, examples = arrangement.widths[:, index], arrangement.examples
        bounds = chunks.offsets_of(widths * arrangement.heights)
        slot = np.repeat(np.arange(len(arrangement)), np.diff(arrangement.bounds))
        rank = np.arange(len(examples)) - arrangement.bounds[slot]
        parts = [self._lengths(group, name)[examples] for name in names]
        lengths = np.sum(parts, axis=0)
        before = chunks.offsets_of(lengths)
        starts = bounds[slot] + (before[:-1] - before[arrangement.bounds[slot]] if self.pack else rank * widths[slot])
        ones = np.ones(len(examples), np.int64)

        def filled(firsts: np.ndarray, step: int, counts: np.ndarray, places: np.ndarray) -> np.ndarray:
            out = _zeros(bounds[-1])
            kernels.fill_rows(firsts, step, counts, places, out)
            return out

        tokens = _zeros(bounds[-1])
        for name, part, places in zip(names, parts, (starts, starts + parts[0]), strict=False):
            values, offsets = chunks.rows(group.column(name))
            kernels.copy_rows(values, offsets[examples], part, places, tokens)
        arrays = {"encoder_input_tokens" if side == "encoder" else "decoder_target_tokens": tokens}
        if side == "decoder":
            shifted = _zeros(bounds[-1])
            shifted[1:] = tokens[:-1]
            row_starts = chunks.offsets_of(np.repeat(widths, arrangement.heights))[:-1]
            # In a packed row, BOS also follows the last example.
            fresh = np.concatenate([row_starts, starts + lengths]) if self.pack else row_starts
            shifted[fresh[fresh < len(shifted)]] = self.bos_id
            unscored = parts[0] * (len(names) > 1 and self.loss_on_targets_only)
            arrays["decoder_input_tokens"] = shifted
            arrays["decoder_loss_weights"] = filled(ones, 0, lengths - unscored, starts + unscored)
            if len(names) > 1:
                arrays["decoder_causal_attention"] = filled(ones, 0, np.minimum(parts[0] + 1, lengths), starts)
        if self.pack:
            arrays[f"{side}_segment_ids"] = filled(rank + 1, 0, lengths, starts)
            arrays[f"{side}_positions"] = filled(ones - 1, 1, lengths, starts)
        return bounds, arrays


def _zeros(count: int) -> np.ndarray:
    """Aligned to 64 bytes, so that TensorFlow takes a batch without a copy."""
    spare = np.zeros(count + 16, np.int32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]
