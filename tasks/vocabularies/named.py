"""What the vocabularies that `tasks.vocabulary` returns have in common."""

import abc
import functools
import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tasks.bridge import callbacks
from tasks.core import chunks


class NamedVocabulary(abc.ABC):
    """Knows the arguments that it was asked for with, and encodes many texts in one call."""

    name: str
    asked_extra_ids: int

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of `tasks.vocabulary` that make it again. Defaults are left out."""
        extra_ids = {"extra_ids": self.asked_extra_ids} if self.asked_extra_ids else {}
        return {"name": self.name, **extra_ids}

    @property
    @abc.abstractmethod
    def content_hash(self) -> str:
        """Differs whenever the ids of some text would, `special_tokens=` apart."""

    @abc.abstractmethod
    def encode_batch(self, texts: pa.Array) -> pa.Array:
        """The int32 ids of each text, without EOS."""


@functools.cache
def hash_of(model: bytes) -> str:
    """The hash of a vocabulary's file, worked out once for all the tasks that share it."""
    return hashlib.sha256(model).hexdigest()


def encode_in_graph(
    vocabulary: NamedVocabulary, texts: tf.Tensor | tf.RaggedTensor
) -> tf.Tensor | tf.RaggedTensor:
    """`encode_tf` by way of `encode_batch`, so that ids are the same cached and uncached."""
    if isinstance(texts, tf.RaggedTensor):
        return texts.with_flat_values(encode_in_graph(vocabulary, texts.flat_values))
    texts = tf.convert_to_tensor(texts, tf.string)
    if texts.shape.rank is None:  # As a tf.py_function leaves it.
        texts = tf.ensure_shape(texts, [])
    if texts.shape.rank > 1:
        return encode_in_graph(
            vocabulary, tf.RaggedTensor.from_tensor(texts, ragged_rank=texts.shape.rank - 1)
        )

    def encode(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return chunks.rows(vocabulary.encode_batch(pa.array(flat, chunks.TEXT)))

    ids, offsets = callbacks.numpy_function(encode, [tf.reshape(texts, [-1])], [tf.int32, tf.int64])
    ids = tf.reshape(ids, [-1])
    if not texts.shape.rank:
        return ids
    return tf.RaggedTensor.from_row_splits(ids, tf.reshape(offsets, [-1]), validate=False)
