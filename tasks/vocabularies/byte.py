"""The byte vocabulary of ByT5: 0 is padding, 1 is EOS, 2 is unknown, and byte b is b + 3."""

import numpy as np
import pyarrow as pa
import seqio

from tasks.core import chunks
from tasks.core.stable_names import stable_name
from tasks.vocabularies.named import NamedVocabulary

FIRST_BYTE_ID = 3


@stable_name("Bytes")
class Bytes(NamedVocabulary, seqio.ByteVocabulary):
    """seqio's `ByteVocabulary`, and equal to it."""

    def __init__(self, name: str = "bytes", extra_ids: int = 0) -> None:
        seqio.ByteVocabulary.__init__(self, extra_ids)
        self.name, self.asked_extra_ids = name, extra_ids

    @property
    def content_hash(self) -> str:
        return "bytes"

    def encode_batch(self, texts: pa.Array) -> pa.Array:
        data, offsets = chunks.text_bytes(texts)
        return chunks.from_rows(np.add(data, FIRST_BYTE_ID, dtype=np.int32), offsets)

    def __repr__(self) -> str:
        return f"vocabulary('bytes', extra_ids={self.extra_ids})"
