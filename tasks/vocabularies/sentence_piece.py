"""A SentencePiece model, run by the `sentencepiece` library."""

from typing import Any

import pyarrow as pa
import seqio
import tensorflow as tf
from google.protobuf.message import DecodeError

from tasks import chunks
from tasks.errors import TaskcacheError
from tasks.vocabularies import threads
from tasks.vocabularies.named import NamedVocabulary, encode_in_graph, hash_of

# A batch starts a thread, which takes as long as encoding this many short texts.
_FEW_TEXTS = 8


class SentencePiece(NamedVocabulary, seqio.SentencePieceVocabulary):
    """seqio's `SentencePieceVocabulary`, with one tokenizer behind `encode` and `encode_tf`.

    seqio's `encode_tf` uses tensorflow-text, which is slower and breaks a few ties differently.
    """

    def __init__(self, name: str, extra_ids: int = 0) -> None:
        seqio.SentencePieceVocabulary.__init__(self, name, extra_ids)
        self.name, self.asked_extra_ids = name, extra_ids

    @property
    def tokenizer(self) -> Any:
        try:
            return super().tokenizer
        except tf.errors.OpError as error:
            raise TaskcacheError(f"Cannot read the vocabulary '{self.name}': {error.message}") from None
        except (DecodeError, RuntimeError, OSError):
            raise TaskcacheError(f"The vocabulary '{self.name}' is not a SentencePiece model.") from None

    @property
    def sp_model(self) -> bytes:
        _ = self.tokenizer
        return super().sp_model

    @property
    def content_hash(self) -> str:
        return hash_of(self.sp_model)

    def encode_batch(self, texts: pa.Array) -> pa.Array:
        count = threads.for_text(texts.nbytes)
        if len(texts) < _FEW_TEXTS and count == 1:
            return chunks.from_arrays([self.tokenizer.encode(text, return_type="numpy") for text in texts.to_pylist()])
        return chunks.from_arrays(self.tokenizer.encode(texts.to_pylist(), num_threads=count, return_type="numpy"))

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return encode_in_graph(self, s)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, seqio.SentencePieceVocabulary) and self.sp_model == other.sp_model

    def __repr__(self) -> str:
        return f"vocabulary({self.name!r}, extra_ids={self.extra_ids})"

    __str__ = __repr__
