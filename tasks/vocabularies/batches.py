"""Finds the way to tokenize a whole column with a vocabulary, ours or one of seqio's."""

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private
from tasks.core import chunks
from tasks.vocabularies.byte import Bytes
from tasks.vocabularies.named import NamedVocabulary

# seqio makes a new one for each call of `encode_tf`.
_TF_TOKENIZERS: dict[tuple[bytes, bool], Any] = {}


def batch_encoder(vocabulary: seqio.Vocabulary) -> Callable[[pa.Array], pa.Array] | None:
    """A function from texts to the ids that `encode_tf` gives, or None if there is none.

    Types must match exactly, because a subclass may encode in its own way.
    """
    if isinstance(vocabulary, NamedVocabulary):
        return vocabulary.encode_batch
    if type(vocabulary) is seqio.ByteVocabulary:
        return Bytes().encode_batch
    if type(vocabulary) is seqio.SentencePieceVocabulary:
        return functools.partial(_encode_with_tensorflow_text, vocabulary)
    return None


def _encode_with_tensorflow_text(vocabulary: seqio.Vocabulary, texts: pa.Array) -> pa.Array:
    if not len(texts):
        return pa.array([], pa.large_list(pa.int32()))
    key = vocabulary.sp_model, seqio_private.uses_fast_tokenizer(vocabulary)
    if key not in _TF_TOKENIZERS:
        _TF_TOKENIZERS[key] = vocabulary.tf_tokenizer
    ids = _TF_TOKENIZERS[key].tokenize(tf.constant(texts.to_numpy(zero_copy_only=False), tf.string))
    return chunks.from_rows(ids.values.numpy(), ids.row_splits.numpy().astype("int64"))
