"""Readies a feature converter for a reader, and refuses one that would spoil the data."""

import copy
import dataclasses
from collections.abc import Callable, Mapping

import seqio
import tensorflow as tf

from tasks.batching.causal_lm import CausalFeatures, CausalLM, Reading, remembering
from tasks.batching.model_features import ModelFeatures
from tasks.bridge import seqio_private, tf_data
from tasks.core.chunks import LOSS_MASK
from tasks.errors import TaskcacheError
from tasks.preprocessors.loss_masks import has_mask
from tasks.reading.request import Request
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


def runs_on_chunks(converter: seqio.FeatureConverter) -> bool:
    """False for a converter that must run in tf.data."""
    return type(converter) is CausalLM or ModelFeatures.can_build(converter)


def on_chunks(
    converter: seqio.FeatureConverter,
    lengths: Mapping[str, int],
    features: Mapping[str, seqio.Feature],
) -> ModelFeatures:
    """The work of a converter that `runs_on_chunks`."""
    if isinstance(converter, CausalLM):
        return CausalFeatures.of_task(converter, lengths, features)
    return ModelFeatures.of(with_start_id(converter, features), lengths, has_mask(features))


def check_takes_mask(
    converter: seqio.FeatureConverter, features: Mapping[str, seqio.Feature], name: str
) -> None:
    """Raises if the task or mixture `name` has a loss mask that a converter in tf.data drops."""
    passed = seqio_private.converter_settings(converter).get("passthrough_features") or ()
    taken = {*getattr(converter, "TASK_FEATURES", ()), *passed}
    if has_mask(features) and LOSS_MASK not in taken and not isinstance(converter, CausalLM):
        raise TaskcacheError(
            f"'{name}' has a '{LOSS_MASK}', which {type(converter).__name__} would drop here: the"
            " model would be trained on the prompts too.",
            remedy="Use tasks.CausalLM, or one of seqio's LM converters in a tasks.Loader.",
        )


def for_any_converter(
    name: str,
    features: Mapping[str, seqio.Feature],
    request: Request,
    read: Callable[[Request], tf.data.Dataset],
) -> tf.data.Dataset:
    """What `get_dataset` returns: `read(request)`, which `CausalLM` can read again in its way."""
    converter = seqio_private.converter_of_caller()
    if converter is not None:
        check_takes_mask(converter, features, name)
    if not isinstance(converter, CausalLM):
        markers.warn_if_zero_is_a_token(features)
    causal = dataclasses.replace(request, is_causal=True)
    return remembering(read(request), Reading(features, lambda: read(causal)))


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


def added_bos(
    converter: seqio.FeatureConverter,
    lengths: Mapping[str, int],
    features: Mapping[str, seqio.Feature],
) -> tuple[str, int] | None:
    """The feature that the converter puts a BOS before, and that id; None if that is not known."""
    if not isinstance(converter, (*_DECODER_ONLY, seqio.EncDecFeatureConverter)):
        return None
    has_prefix = isinstance(converter, _DECODER_ONLY) and "inputs" in lengths
    return "inputs" if has_prefix else "targets", with_start_id(converter, features).bos_id


def convert(
    converter: seqio.FeatureConverter,
    dataset: tf.data.Dataset,
    lengths: Mapping[str, int],
    features: Mapping[str, seqio.Feature],
) -> tf.data.Dataset:
    """The converter's dataset, which fails at an example whose 0 seqio would take for padding."""
    kind, given = type(converter).__name__, dataset
    dataset = remembering(dataset, Reading(features, lambda: given))

    def refuse_zeros_in_packer(examples: tf.data.Dataset) -> tf.data.Dataset:
        for name in examples.element_spec:
            cause = f"{kind} packs with seqio's packer, which takes every 0 for padding"
            examples = _refusing_zeros(examples, name, cause)
        return examples

    if seqio_private.masks_by_ids(converter) and not converter.pack:
        for name in lengths.keys() & features.keys() & {"inputs", "targets"}:
            if markers.token_at_zero(features[name].vocabulary) is not None:
                cause = f"{kind} runs seqio's own code, which takes id 0 for padding"
                dataset = _refusing_zeros(dataset, name, cause)
    with seqio_private.before_packing(refuse_zeros_in_packer):
        return converter(dataset, lengths)


def _refusing_zeros(dataset: tf.data.Dataset, name: str, cause: str) -> tf.data.Dataset:
    def holds_zero(example: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.reduce_any(tf.cast(example[name], tf.int32) == 0)  # The packer casts so.

    message = (
        f"{cause}, and an example's '{name}' holds a real 0. Add 1 before that and subtract it"
        " after, or use seqio's LMFeatureConverter, PrefixLMFeatureConverter or"
        " EncDecFeatureConverter itself, whose masks a Loader builds from lengths."
    )
    return tf_data.failing_where(dataset, holds_zero, message)
