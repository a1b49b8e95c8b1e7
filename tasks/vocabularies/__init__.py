"""Vocabularies by name. None of them loads anything until it is first used."""

import functools
import os
from collections.abc import Mapping

import seqio
from absl import logging

from tasks.errors import TaskcacheError
from tasks.vocabularies.byte import Bytes
from tasks.vocabularies.hugging_face import HuggingFace
from tasks.vocabularies.sentence_piece import SentencePiece


def vocabulary(name: str | os.PathLike[str], extra_ids: int = 0, eos: str | None = None) -> seqio.Vocabulary:
    """A `seqio.Vocabulary` that tokenizes whole chunks.

    Args:
        name: "bytes", a SentencePiece `.model` file, a `tokenizer.json` file or its folder, or
            the name of a model on the Hugging Face Hub.
        extra_ids: how many sentinel ids the vocabulary ends with, as span corruption needs.
        eos: the token that ends a sequence, for a Hugging Face tokenizer that does not tell.
    """
    name = os.fspath(name)
    if not isinstance(extra_ids, int) or extra_ids < 0:
        raise TaskcacheError(f"extra_ids must be a whole number, 0 or more, but is {extra_ids!r}.")
    if name.lower() == "byte" or (name.lower() == "bytes" != name):
        raise TaskcacheError(f"Unknown vocabulary '{name}'. Did you mean 'bytes'?")
    if name != "bytes" and not name.endswith((".model", ".spm")):
        return HuggingFace(name, extra_ids, eos)
    if eos is not None:
        raise TaskcacheError(f"The vocabulary '{name}' has its own EOS; `eos` is for Hugging Face tokenizers.")
    return Bytes(name, extra_ids) if name == "bytes" else SentencePiece(name, extra_ids)


def warn_if_zero_is_a_token(output_features: Mapping[str, seqio.Feature]) -> None:
    """seqio's packer and converters take id 0 for padding, and drop tokens where it is not."""
    for feature in output_features.values():
        words = getattr(feature, "vocabulary", None)
        if isinstance(words, HuggingFace) and words.pad_id != 0:
            _warn_once(words.name, words.pieces([0])[0])
        elif isinstance(words, seqio.SentencePieceVocabulary) and words.tokenizer.pad_id() != 0:
            _warn_once(words.sentencepiece_model_file, words.tokenizer.id_to_piece(0))


@functools.cache
def _warn_once(name: str, piece: str) -> None:
    logging.warning(
        "Id 0 is the token %r in the vocabulary '%s', but seqio's feature converters take it for padding: they give it"
        " no loss, and lose tokens when packing. tasks.Loader builds the same features from lengths.",
        piece,
        name,
    )
