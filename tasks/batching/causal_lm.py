"""Batches as transformers' decoder-only models take them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks import vocabularies
from tasks.batching import arrangement
from tasks.batching.model_features import TASK_IDS, ModelFeatures, Writer
from tasks.bridge import tf_data
from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import starts, tokens
from tasks.preprocessors.loss_masks import LossMask, fit_turns, has_mask
from tasks.vocabularies import markers

_KEYS = ("input_ids", "labels", "position_ids")
_READING = "_taskcache_reading"


class Reading(NamedTuple):
    """What a dataset of ours was read from. `again` gives it as `CausalLM` needs it."""

    features: Mapping[str, seqio.Feature]
    again: Callable[[], tf.data.Dataset]


def remembering(dataset: tf.data.Dataset, reading: Reading) -> tf.data.Dataset:
    """The same dataset. A converter is given no vocabulary, and documents that are cut already."""
    setattr(dataset, _READING, reading)
    return dataset


@stable_name("CausalLM")
class CausalLM(seqio.FeatureConverter):
    """Gives `input_ids`, `labels` and `position_ids`. The model shifts the labels.

    A row has the length of `targets`, and that of `inputs` if the task has prompts.

    Args:
        pack: whether documents share a row. Each starts at position 0.
        vocabulary: only for a dataset that does not come straight from one of our tasks or
            mixtures. Each of its examples is taken for a whole document.
    """

    TASK_FEATURES: ClassVar = {"targets": seqio.FeatureConverter.FeatureSpec(tf.int32)}
    MODEL_FEATURES: ClassVar = dict.fromkeys(_KEYS, seqio.FeatureConverter.FeatureSpec(tf.int64))
    PACKING_FEATURE_DTYPES: ClassVar[dict[str, tf.DType]] = {}

    def __init__(
        self,
        pack: bool = True,
        vocabulary: seqio.Vocabulary | str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(pack=pack)
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = vocabularies.vocabulary(vocabulary)
        self._vocabulary: Any = vocabulary

    def __call__(
        self, ds: tf.data.Dataset, task_feature_lengths: Mapping[str, int]
    ) -> tf.data.Dataset:
        return self._convert_features(ds, task_feature_lengths)

    def get_model_feature_lengths(self, task_feature_lengths: Mapping[str, int]) -> dict[str, int]:
        return dict.fromkeys(_KEYS, sum(task_feature_lengths.values()))

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Mapping[str, int]
    ) -> tf.data.Dataset:
        reading = getattr(ds, _READING, None) or self._reading_of(ds, task_feature_lengths)
        made = CausalFeatures.of_task(self, task_feature_lengths, reading.features)
        names = [*task_feature_lengths, *[LOSS_MASK] * made.has_mask]
        examples = reading.again().map(
            tf_data.without_autograph(lambda example: {name: example[name] for name in names})
        )
        schema = pa.schema(dict.fromkeys(_KEYS, pa.large_list(pa.int64())))
        rows = tf_data.map_chunks(examples, lambda chunk, _: made.rows_of(chunk), False, schema)
        return rows.map(
            tf_data.without_autograph(
                lambda row: {key: tf.ensure_shape(row[key], made.widths) for key in _KEYS}
            )
        )

    def _reading_of(self, dataset: tf.data.Dataset, lengths: Mapping[str, int]) -> Reading:
        if self._vocabulary is None:
            raise TaskcacheError(
                "CausalLM cannot tell this dataset's BOS, EOS and padding. Give it vocabulary=, or"
                " use it in a tasks.Loader."
            )
        names = [name for name in ("inputs", "targets") if name in dataset.element_spec]
        features = dict.fromkeys(names, seqio.Feature(self._vocabulary))
        bos_id = markers.added_start_id(self._vocabulary)
        if LOSS_MASK in dataset.element_spec:
            return Reading(features | {LOSS_MASK: LossMask()}, lambda: fit_turns(dataset, lengths))
        if "inputs" in features:
            dataset = starts.join_to_prompt(dataset, bos_id, self._vocabulary.eos_id)
        if bos_id is not None:
            dataset = starts.add_bos(dataset, bos_id, may_have_it=True)
        if "inputs" not in features:
            dataset = tokens.split_long(dataset, lengths)
        return Reading(features, lambda: dataset)


@dataclasses.dataclass(frozen=True)
class CausalFeatures(ModelFeatures):
    """The work of `CausalLM`, on chunks."""

    pad_id: int

    @classmethod
    def of_task(
        cls,
        converter: CausalLM,
        limits: Mapping[str, int],
        features: Mapping[str, seqio.Feature],
    ) -> "CausalFeatures":
        """For examples with these output features."""
        names = ("inputs", "targets") if "inputs" in features else ("targets",)
        if set(limits) != set(names) or "targets" not in features:
            raise TaskcacheError(
                f"CausalLM needs the lengths of {list(names)}, whose sum is that of a row, and got"
                f" {sorted(limits)}. The examples have {sorted(features)}."
            )
        return cls(
            sequences={"decoder": names},
            limits=limits,
            pack=converter.pack,
            bos_id=0,
            loss_on_targets_only=True,
            checks_lengths=True,
            has_mask=has_mask(features),
            pad_id=markers.padding_id(features["targets"].vocabulary),
        )

    def rows_of(self, examples: Chunk) -> Chunk:
        """The rows that these examples make by themselves."""
        if self.pack:
            slots = arrangement.packed(self.lengths(examples), self.widths)
        else:
            slots = arrangement.one_each(examples.num_rows, self.widths)
        arrays = self.build(examples, slots)(0, len(slots))
        offsets = np.arange(len(slots) + 1) * self.widths[0]
        return pa.record_batch(
            {key: chunks.from_rows(arrays[key].ravel(), offsets) for key in _KEYS}
        )

    def _writer(self, side: str, with_task_ids: bool) -> Writer:
        from tasks.batching import kernels

        lay_out = functools.partial(kernels.lay_out_causal, pad_id=self.pad_id, packs=self.pack)
        return [*_KEYS, *[TASK_IDS] * with_task_ids], np.int64, lay_out
