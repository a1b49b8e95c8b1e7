"""The known steps that turn text into sequences of a given length, seqio's spellings included."""

import inspect
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, suggestion
from tasks.preprocessors.loss_masks import LOSSES, TRIMMED, LossMask, fit_turns, has_mask
from tasks.preprocessors.steps import (
    NeedsTensorFlowError,
    Preprocessor,
    Trait,
    chunk_function,
    chunk_step,
    register_chunk_version,
)
from tasks.vocabularies import markers
from tasks.vocabularies.batches import batch_encoder

Features = Mapping[str, seqio.Feature]
Lengths = Mapping[str, int] | None

PRETOKENIZED = "_pretokenized"


@register_chunk_version(seqio.preprocessors.rekey)
def _rekey(chunk: Chunk, key_map: Mapping[str, str | None] | None = None) -> Chunk:
    if not key_map:
        return chunk
    columns = chunks.columns_of(chunk)
    for old in key_map.values():
        if old and old not in columns:
            raise TaskcacheError(
                f"rekey asks for '{old}', but examples have"
                f" {list(columns)}.{suggestion(old, columns)}"
            )
    blank = pa.repeat(pa.scalar(b"", chunks.TEXT), chunk.num_rows)
    return pa.record_batch({new: columns[old] if old else blank for new, old in key_map.items()})


@register_chunk_version(seqio.preprocessors.tokenize, Trait.TOKENIZES)
def _tokenize(
    chunk: Chunk, output_features: Features, copy_pretokenized: bool = True, with_eos: bool = False
) -> Chunk:
    changed = {}
    for name, column in chunks.columns_of(chunk).items():
        if name not in output_features:
            continue
        feature = output_features[name]
        if copy_pretokenized:
            changed[name + PRETOKENIZED] = column
        if type(feature.vocabulary) is not seqio.PassThroughVocabulary:
            encode = batch_encoder(feature.vocabulary)
            if encode is None or column.type != chunks.TEXT:
                raise NeedsTensorFlowError(
                    f"Feature '{name}' is not one string, or its vocabulary takes no batches."
                )
            column = encode(column)
        changed[name] = _with_eos(name, column, feature) if with_eos and feature.add_eos else column
    return chunks.with_columns(chunk, changed)


@register_chunk_version(seqio.preprocessors.tokenize_and_append_eos, Trait.TOKENIZES)
def _tokenize_and_append_eos(
    chunk: Chunk, output_features: Features, copy_pretokenized: bool = True
) -> Chunk:
    return _tokenize(chunk, output_features, copy_pretokenized, with_eos=True)


@register_chunk_version(seqio.preprocessors.append_eos, Trait.APPENDS_EOS)
def _append_eos(chunk: Chunk, output_features: Features) -> Chunk:
    return _append_eos_after_trim(chunk, output_features, None)


@register_chunk_version(seqio.preprocessors.append_eos_after_trim, Trait.APPENDS_EOS)
def _append_eos_after_trim(
    chunk: Chunk, output_features: Features, sequence_length: Lengths = None
) -> Chunk:
    for name in chunk.schema.names:
        if name in output_features and output_features[name].add_eos:
            length = (sequence_length or {}).get(name)
            if length is not None and chunks.is_tokens(chunk.schema.field(name).type):
                chunk = _cut(chunk, name, length - 1)
            chunk = chunks.with_columns(
                chunk, {name: _with_eos(name, chunk.column(name), output_features[name])}
            )
    return chunk


@stable_name("trim")
def trim(
    dataset: tf.data.Dataset, output_features: Features, sequence_length: Lengths
) -> tf.data.Dataset:
    """The step that ends every task in seqio: cuts each output feature to its length."""
    return seqio.utils.trim_dataset(dataset, sequence_length, output_features)


@register_chunk_version(trim)
def _trim(chunk: Chunk, output_features: Features, sequence_length: Lengths) -> Chunk:
    for field in chunk.schema:
        length = (sequence_length or {}).get(field.name)
        if field.name in output_features and length is not None and pa.types.is_nested(field.type):
            if not isinstance(length, int):
                raise NeedsTensorFlowError(
                    f"Feature '{field.name}' is not trimmed along its first dimension alone."
                )
            chunk = _cut(chunk, field.name, length)
    return chunk


def count_trimmed(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """On chunks, starts the columns `LOSSES`."""
    return dataset


@register_chunk_version(count_trimmed)
def _count_trimmed(chunk: Chunk) -> Chunk:
    return chunks.with_columns(chunk, dict.fromkeys(LOSSES, np.zeros(chunk.num_rows, np.int64)))


@stable_name("tokenize_text")
def tokenize_text(
    dataset: tf.data.Dataset, output_features: Features, copy_pretokenized: bool = True
) -> tf.data.Dataset:
    """Like `seqio.preprocessors.tokenize`, but leaves alone the features that are not text."""
    texts = [
        name
        for name, spec in dataset.element_spec.items()
        if getattr(spec, "dtype", None) == tf.string
    ]
    return seqio.preprocessors.tokenize(
        dataset, _to_tokenize(output_features, texts), copy_pretokenized
    )


@register_chunk_version(tokenize_text, Trait.TOKENIZES)
def _tokenize_text(
    chunk: Chunk, output_features: Features, copy_pretokenized: bool = True
) -> Chunk:
    texts = [field.name for field in chunk.schema if chunks.shape_of(field.type)[1] == chunks.TEXT]
    return _tokenize(chunk, _to_tokenize(output_features, texts), copy_pretokenized)


def _to_tokenize(output_features: Features, texts: list[str]) -> Features:
    return {
        name: feature
        for name, feature in output_features.items()
        if name in texts and not isinstance(feature.vocabulary, seqio.PassThroughVocabulary)
    }


@chunk_step
@stable_name("split_long")
def split_long(chunk: Chunk, sequence_length: Lengths = None, feature: str = "targets") -> Chunk:
    """Cuts a long example into several of at most `sequence_length[feature]` tokens, losing none.

    Each piece repeats the example's other features. Only the first has the `_pretokenized` text,
    which would otherwise take memory as the square of the length.
    """
    length = (sequence_length or {}).get(feature)
    if length is None:
        return chunk
    offsets = chunks.token_offsets(token_column(chunk, feature, "split_long"))
    pieces = np.maximum(1, -(-np.diff(offsets) // length))
    if not len(pieces) or pieces.max() == 1:
        return chunk
    origin = np.repeat(np.arange(len(pieces)), pieces)
    place = np.arange(len(origin)) - offsets_of(pieces)[origin]
    columns = {}
    for name, column in chunks.columns_of(chunk).items():
        if name == feature:
            columns[name] = chunks.recut(
                column, np.append(offsets[origin] + place * length, offsets[-1])
            )
        elif name == feature + PRETOKENIZED and column.type == chunks.TEXT:
            columns[name] = column.take(pa.array(origin, mask=place > 0)).fill_null(b"")
        elif name in LOSSES:
            columns[name] = pa.array(column.to_numpy()[origin] * (place == 0))
        else:
            columns[name] = column.take(origin)
    return pa.record_batch(columns)


@stable_name("append_eos_and_fit")
def append_eos_and_fit(
    dataset: tf.data.Dataset, output_features: Features, sequence_length: Lengths = None
) -> tf.data.Dataset:
    """Appends EOS, and splits long examples if `targets` is the only sequence, or else trims them.

    Examples with a loss mask get no EOS, and lose their last turns.
    """
    if has_mask(output_features):
        return fit_turns(dataset, sequence_length)
    if _is_targets_only(output_features, dataset.element_spec, sequence_length):
        return split_long(seqio.preprocessors.append_eos(dataset, output_features), sequence_length)
    return seqio.preprocessors.append_eos_after_trim(dataset, output_features, sequence_length)


@register_chunk_version(append_eos_and_fit, Trait.APPENDS_EOS)
def _append_eos_and_fit(chunk: Chunk, output_features: Features, sequence_length: Lengths) -> Chunk:
    if has_mask(output_features):
        return inspect.unwrap(fit_turns)(chunk, sequence_length)
    if _is_targets_only(output_features, chunk.schema.names, sequence_length):
        return inspect.unwrap(split_long)(_append_eos(chunk, output_features), sequence_length)
    return _append_eos_after_trim(chunk, output_features, sequence_length)


def is_extra(feature: seqio.Feature) -> bool:
    """Whether it is a number or list that merely comes along, as a typed column does."""
    return isinstance(feature, seqio.ContinuousFeature) and not feature.required


def counts_as_tokens(feature: seqio.Feature) -> bool:
    """Whether its length is part of an example's size."""
    return not is_extra(feature) and not isinstance(feature, LossMask)


def _is_targets_only(output_features: Features, made: Collection[str], lengths: Lengths) -> bool:
    """A label, or a vector of floats without a length, is no sequence. Each piece repeats it."""
    sequences = {
        name: feature
        for name, feature in output_features.items()
        if name in made and feature.rank
        if name in (lengths or {}) or (feature.dtype.is_integer and not is_extra(feature))
    }
    targets = sequences.pop("targets", None)
    return not sequences and targets is not None and targets.rank == 1 and targets.dtype.is_integer


def is_one_to_one(step: Preprocessor) -> bool:
    """Whether the step only ends or trims each example, and so may as well run after a shuffle."""
    return chunk_function(step) in (_append_eos, _append_eos_after_trim, _trim)


def token_column(chunk: Chunk, name: str, step: str) -> pa.Array:
    """The column that `step` works on, which must hold token ids."""
    if name not in chunk.schema.names:
        raise TaskcacheError(
            f"{step} needs the feature '{name}', but examples have {chunk.schema.names}."
        )
    column = chunk.column(name)
    if not chunks.is_tokens(column.type):
        raise TaskcacheError(
            f"{step} needs '{name}' to be a flat sequence of ids. Put it after tokenizing."
        )
    return column


def _cut(chunk: Chunk, name: str, length: int) -> Chunk:
    """Keeps the first `length` items of a feature."""
    column = chunk.column(name)
    lengths = chunks.lengths(column)
    if lengths.max(initial=0) <= length:
        return chunk
    kept = np.minimum(lengths, length)
    changed = {name: chunks.heads(column, kept)}
    if TRIMMED in chunk.schema.names:
        changed[TRIMMED] = pa.array(chunk.column(TRIMMED).to_numpy() + lengths - kept)
    return chunks.with_columns(chunk, changed)


def _with_eos(name: str, column: pa.Array, feature: seqio.Feature) -> pa.Array:
    if not chunks.is_tokens(column.type):
        raise NeedsTensorFlowError(
            f"Cannot append EOS to '{name}', which is not a flat sequence of ids."
        )
    eos_id = feature.vocabulary.eos_id
    if eos_id is None or eos_id < 0:
        raise TaskcacheError(
            f"The vocabulary of '{name}' has no EOS. Give the feature add_eos=False."
        )
    if markers.matches_special_tokens(feature.vocabulary):
        column = chunks.without_last(column, eos_id)
    return chunks.appended(column, eos_id)
