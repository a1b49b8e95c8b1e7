"""Builds the features of seqio's three main converters from chunks.

Every mask comes from lengths. seqio's come from ids, and are wrong where id 0 is a token.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import seqio

from tasks.batching.arrangement import Arrangement
from tasks.bridge import seqio_private
from tasks.core import chunks, spans
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError

# The arrays of slots `start` to `stop`, each with a first axis of rows.
Slicer = Callable[[int, int], dict[str, np.ndarray]]
# A sequence's keys, their type, and the kernel that fills them in.
Writer = tuple[list[str], type[np.generic], Callable[..., None]]

TASK_IDS = "task_ids"

_IDS = (pa.large_list(pa.int32()), spans.TYPE)
_SEQUENCES: dict[type, dict[str, tuple[str, ...]]] = {
    seqio.LMFeatureConverter: {"decoder": ("targets",)},
    seqio.PrefixLMFeatureConverter: {"decoder": ("inputs", "targets")},
    seqio.EncDecFeatureConverter: {"encoder": ("inputs",), "decoder": ("targets",)},
}


@dataclasses.dataclass(frozen=True)
class ModelFeatures:
    """A converter's work, on chunks."""

    # The task features that are joined into each of the model's sequences.
    sequences: dict[str, tuple[str, ...]]
    limits: Mapping[str, int]
    pack: bool
    bos_id: int
    loss_on_targets_only: bool
    checks_lengths: bool
    has_mask: bool

    @staticmethod
    def can_build(converter: seqio.FeatureConverter) -> bool:
        """False for a converter that must run in tf.data. A subclass may do anything."""
        if type(converter) not in _SEQUENCES:
            return False
        return not seqio_private.converter_settings(converter)["passthrough_features"]

    @classmethod
    def of(
        cls, converter: seqio.FeatureConverter, limits: Mapping[str, int], has_mask: bool
    ) -> "ModelFeatures":
        """The work of a converter that `can_build` accepts."""
        settings = seqio_private.converter_settings(converter)
        if set(limits) != set(converter.TASK_FEATURES):
            raise TaskcacheError(
                f"{type(converter).__name__} needs the lengths of"
                f" {sorted(converter.TASK_FEATURES)}, and got {sorted(limits)}."
            )
        on_targets = settings.get("loss_on_targets_only", False)
        sequences = _SEQUENCES[type(converter)]
        return cls(
            sequences,
            limits,
            converter.pack,
            converter.bos_id,
            on_targets,
            settings["apply_length_check"],
            has_mask,
        )

    @property
    def widths(self) -> list[int]:
        """The length of each sequence."""
        return [sum(self.limits[name] for name in names) for names in self.sequences.values()]

    def lengths(self, group: Chunk) -> np.ndarray:
        """For each example, the room that it takes in each sequence."""
        return np.stack(
            [sum(self._kept_lengths(group, names)) for names in self.sequences.values()], axis=1
        )

    def build(
        self, group: Chunk, arrangement: Arrangement, task_ids: np.ndarray | None = None
    ) -> Slicer:
        """Each batch is written when it is asked for, into memory that the processor has cached."""
        sides = [
            self._sequence(group, arrangement, task_ids, index, *item)
            for index, item in enumerate(self.sequences.items())
        ]
        return lambda start, stop: {
            name: array for side in sides for name, array in side(start, stop).items()
        }

    def _kept_lengths(self, group: Chunk, names: tuple[str, ...]) -> list[np.ndarray]:
        """As in seqio, features are joined first, and then trimmed to their lengths together."""
        room = sum(self.limits[name] for name in names)
        kept: list[np.ndarray] = []
        for name in names:
            kept.append(np.minimum(self._lengths(group, name), room - sum(kept)))
        return kept

    def _lengths(self, group: Chunk, name: str) -> np.ndarray:
        if name not in group.schema.names or group.schema.field(name).type not in _IDS:
            present = [name for name in group.schema.names if name.isprintable()]
            raise TaskcacheError(
                f"The feature converter needs '{name}' as a sequence of int32; examples have"
                f" {present}."
            )
        lengths = chunks.lengths(group.column(name))
        if self.checks_lengths and lengths.max() > self.limits[name]:
            raise TaskcacheError(
                f"An example's '{name}' has {lengths.max()} tokens, over its length of"
                f" {self.limits[name]}."
            )
        return lengths

    def _sequence(
        self,
        group: Chunk,
        arrangement: Arrangement,
        task_ids: np.ndarray | None,
        index: int,
        side: str,
        names: tuple[str, ...],
    ) -> Slicer:
        from tasks.batching import kernels

        widths, examples, bounds = (
            arrangement.widths[:, index],
            arrangement.examples,
            arrangement.bounds,
        )
        origins = offsets_of(widths * arrangement.heights)
        slot = np.repeat(np.arange(len(arrangement)), np.diff(bounds))
        rank = np.arange(len(examples)) - bounds[slot]
        first_ids, first_offsets = chunks.rows(group.column(names[0]))
        last_ids, last_offsets = chunks.rows(group.column(names[-1]))
        is_masked = self.has_mask and "targets" in names
        mask = chunks.rows(group.column(LOSS_MASK))[0] if is_masked else last_ids[:0]
        parts = [lengths[examples] for lengths in self._kept_lengths(group, names)]
        table = np.empty(len(examples), kernels.EXAMPLE)
        table["first_start"], table["last_start"] = first_offsets[examples], last_offsets[examples]
        table["first_length"], table["length"], table["segment"] = parts[0], sum(parts), rank + 1
        table["last_place"] = sum(parts[:-1])
        table["unscored"] = table["last_place"] * self.loss_on_targets_only
        table["task"] = 0 if task_ids is None else task_ids[examples]
        before = offsets_of(table["length"])
        table["place"] = origins[slot] + (
            before[:-1] - before[bounds[slot]] if self.pack else rank * widths[slot]
        )
        keys, dtype, lay_out = self._writer(side, task_ids is not None)
        rows = offsets_of(arrangement.heights)

        def slicer(start: int, stop: int) -> dict[str, np.ndarray]:
            height, width = rows[stop] - rows[start], widths[start]
            out = chunks.allocate(len(keys) * height * width, dtype)
            own = table[bounds[start] : bounds[stop]]
            planes = out.reshape(len(keys), height * width)
            lay_out((first_ids, last_ids), mask, own, origins[start], width, out=planes)
            return dict(zip(keys, out.reshape(len(keys), height, width), strict=True))

        return slicer

    def _writer(self, side: str, with_task_ids: bool) -> Writer:
        from tasks.batching import kernels

        decodes = side == "decoder"
        is_wanted = {
            "decoder_target_tokens" if decodes else "encoder_input_tokens": True,
            "decoder_input_tokens": decodes,
            "decoder_loss_weights": decodes,
            "decoder_causal_attention": len(self.sequences[side]) > 1,
            f"{side}_segment_ids": self.pack,
            f"{side}_positions": self.pack,
            TASK_IDS: decodes and with_task_ids,
        }
        keys = [key for key in is_wanted if is_wanted[key]]
        planes = np.array([keys.index(key) if key in keys else -1 for key in is_wanted])
        settings = {"bos_id": self.bos_id, "packs": self.pack, "planes": planes}
        return keys, np.int32, functools.partial(kernels.lay_out, **settings)
