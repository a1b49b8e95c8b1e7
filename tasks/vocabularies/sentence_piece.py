"""A SentencePiece model, run by the `sentencepiece` library."""

import functools
from typing import Any

import pyarrow as pa
import sentencepiece
import seqio
import tensorflow as tf
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from tasks.core import chunks
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.vocabularies import sentinels, threads
from tasks.vocabularies.named import NamedVocabulary, encode_in_graph, hash_of

# A batch starts a thread, which takes as long as encoding this many short texts.
_FEW_TEXTS = 8


@stable_name("SentencePiece")
class SentencePiece(NamedVocabulary, seqio.SentencePieceVocabulary):
    """seqio's `SentencePieceVocabulary`, with one tokenizer behind `encode` and `encode_tf`.

    seqio's `encode_tf` uses tensorflow-text, which is slower and breaks a few ties differently.
    """

    def __init__(self, name: str, extra_ids: int = 0) -> None:
        # seqio would add its sentinels beside a model's own, and then fail to load it.
        seqio.SentencePieceVocabulary.__init__(self, name, extra_ids=0)
        self.name, self.asked_extra_ids = name, extra_ids

    @property
    def tokenizer(self) -> Any:
        return _processor(self.sp_model)

    @property
    def sp_model(self) -> bytes:
        try:
            as_saved = super().sp_model
        except tf.errors.OpError as error:
            raise TaskcacheError(
                f"Cannot read the vocabulary '{self.name}': {error.message}"
            ) from None
        except (DecodeError, RuntimeError, OSError):
            raise TaskcacheError(
                f"The vocabulary '{self.name}' is not a SentencePiece model."
            ) from None
        return _with_sentinels(as_saved, self.asked_extra_ids)

    @property
    def extra_ids(self) -> int:
        """mT5's model ends in sentinels already; those count."""
        return _sentinel_count(self.sp_model)

    @property
    def content_hash(self) -> str:
        return hash_of(self.sp_model)

    def encode_batch(self, texts: pa.Array) -> pa.Array:
        count = threads.for_text(texts.nbytes)
        if len(texts) < _FEW_TEXTS and count == 1:
            return chunks.from_arrays(
                [self.tokenizer.encode(text, return_type="numpy") for text in texts.to_pylist()]
            )
        return chunks.from_arrays(
            self.tokenizer.encode(texts.to_pylist(), num_threads=count, return_type="numpy")
        )

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return encode_in_graph(self, s)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, seqio.SentencePieceVocabulary) and self.sp_model == other.sp_model

    def __repr__(self) -> str:
        return f"vocabulary({self.name!r}, extra_ids={self.asked_extra_ids})"

    __str__ = __repr__


@functools.cache
def _processor(model: bytes) -> sentencepiece.SentencePieceProcessor:
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@functools.cache
def _sentinel_count(model: bytes) -> int:
    processor = _processor(model)
    return sentinels.count_at_end(processor.get_piece_size(), processor.id_to_piece)


@functools.cache
def _with_sentinels(as_saved: bytes, count: int) -> bytes:
    """The model, ending in at least `count` sentinels, spelled as seqio spells them."""
    own = _sentinel_count(as_saved)
    if count <= own:
        return as_saved
    model = sentencepiece_model_pb2.ModelProto.FromString(as_saved)  # type: ignore[attr-defined]
    del model.pieces[len(model.pieces) - own :]
    for number in reversed(range(count)):
        model.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type="USER_DEFINED")
    return model.SerializeToString()
