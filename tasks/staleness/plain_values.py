"""The content of the library objects that are plain values, such as arrays, dates and patterns.

Other library objects may hold counters and caches, which would never compare equal.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private
from tasks.vocabularies.named import NamedVocabulary, hash_of

_PICKLES_ITS_VALUE = {
    *("argparse", "array", "collections", "datetime", "decimal", "fractions", "operator"),
    *("string", "ml_collections", "sentencepiece", "tokenizers"),
}


def content_of(value: Any, digest: Callable[[Any], str]) -> Any:
    """What stands for the value, or None if it is not one of these. `digest` hashes its parts."""
    if isinstance(value, re.Pattern):
        return ascii(value.pattern), int(value.flags)
    if isinstance(value, tf.DType):
        return value.name
    is_array = isinstance(value, np.ndarray | np.generic | tf.Variable | tf.Tensor)
    if is_array and not tf.is_symbolic_tensor(value):
        array = np.asarray(value)
        data = repr(array.tolist()) if array.dtype == object else array.tobytes()
        return array.shape, array.dtype.str, short_hash(data)
    if isinstance(value, tf.lookup.StaticHashTable):
        return sorted(zip(*(part.numpy().tolist() for part in value.export()), strict=True))
    if isinstance(value, tf.RaggedTensor):
        return digest(value.to_list())
    kind = digest(type(value))
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and hasattr(value, "to_csv"):
        return kind, short_hash(value.to_csv())
    if package in _PICKLES_ITS_VALUE:
        with contextlib.suppress(TypeError):
            _, *state = value.__reduce_ex__(2)
            return kind, digest(
                [list(part) if isinstance(part, Iterator) else part for part in state]
            )
    if isinstance(value, NamedVocabulary):
        return kind, value.content_hash
    if isinstance(value, seqio.SentencePieceVocabulary):
        return kind, hash_of(value.sp_model), seqio_private.uses_fast_tokenizer(value)
    return None


def short_hash(data: str | bytes) -> str:
    """128 bits, as text."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:32]
