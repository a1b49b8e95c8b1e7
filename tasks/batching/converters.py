"""Readies a seqio feature converter for a `Loader`, and refuses one that would spoil the data."""

import copy
import functools
from collections.abc import Mapping

import numpy as np
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private, tf_data
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors.steps import chunk_step
from tasks.vocabularies import markers

_DECODER_ONLY = (seqio.LMFeatureConverter, seqio.DecoderFeatureConverter)


def check_keeps_inputs(
    converter: seqio.FeatureConverter,
    lengths: Mapping[str, int],
    features: Mapping[str, seqio.Feature],
    name: str,
) -> None:
    """Raises if the task or mixture `name` has prompts, and the converter would drop them."""
    if (
        "inputs" in features
        and "inputs" not in lengths
        and seqio_private.converts_like(converter, _DECODER_ONLY)
    ):
        raise TaskcacheError(
            f"'{name}' has 'inputs', which {type(converter).__name__} would drop: the model"
            " would see answers without their prompts. Use seqio.PrefixLMFeatureConverter,"
            " with lengths for 'inputs' and 'targets'."
        )


def with_start_id(
    converter: seqio.FeatureConverter, features: Mapping[str, seqio.Feature]
) -> seqio.FeatureConverter:
    """A converter that starts documents from the vocabulary's BOS, unless it has a `bos_id`."""
    if "targets" not in features or getattr(converter, "bos_id", None) != 0:
        return converter
    converter = copy.copy(converter)
    seqio_private.set_bos_id(converter, markers.start_id(features["targets"].vocabulary))
    for name, part in list(vars(converter).items()):  # As `DecoderFeatureConverter` has.
        if isinstance(part, seqio.FeatureConverter):
            setattr(converter, name, with_start_id(part, features))
    return converter


def feature_after_bos(converter: seqio.FeatureConverter, lengths: Mapping[str, int]) -> str | None:
    """The feature that the converter puts its BOS before; None if that is not known."""
    if isinstance(converter, _DECODER_ONLY):
        return "inputs" if "inputs" in lengths else "targets"
    return "targets" if isinstance(converter, seqio.EncDecFeatureConverter) else None


def without_bos(chunk: Chunk, feature: str, bos_id: int) -> Chunk:
    """Drops the BOS that a document came with, since the converter adds one."""
    ids, offsets = chunks.rows(chunk.column(feature))
    has_bos = np.diff(offsets) > 1
    has_bos[has_bos] = ids[offsets[:-1][has_bos]] == bos_id
    kept = np.delete(ids, offsets[:-1][has_bos])
    column = chunks.from_rows(kept, offsets - chunks.offsets_of(has_bos))
    return chunks.with_columns(chunk, {feature: column})


dataset_without_bos = chunk_step(without_bos)


def convert(
    converter: seqio.FeatureConverter, dataset: tf.data.Dataset, lengths: Mapping[str, int]
) -> tf.data.Dataset:
    """The converter's dataset, which fails at an example that seqio's packer would corrupt."""

    def refuse_zeros(examples: tf.data.Dataset) -> tf.data.Dataset:
        for name in examples.element_spec:
            message = (
                f"{type(converter).__name__} packs with seqio's packer, which takes every 0 for"
                f" padding, and an example's '{name}' holds a real 0. Give it pack=False, or add 1"
                " before packing and subtract it after. seqio's own LMFeatureConverter,"
                " PrefixLMFeatureConverter and EncDecFeatureConverter are safe in a Loader."
            )
            examples = tf_data.failing_where(
                examples, functools.partial(_holds_zero, name), message
            )
        return examples

    with seqio_private.before_packing(refuse_zeros):
        return converter(dataset, lengths)


def _holds_zero(name: str, example: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.reduce_any(tf.cast(example[name], tf.int32) == 0)  # The packer casts so.
