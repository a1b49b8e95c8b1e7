"""The ids that start and end a document, and whether the data may hold them already."""

import functools
from collections.abc import Mapping

import seqio
from absl import logging

from tasks.vocabularies.hugging_face import HuggingFace


def matches_special_tokens(vocabulary: seqio.Vocabulary) -> bool:
    """Whether a document may come with its own BOS or EOS, and so must not get a second."""
    return isinstance(vocabulary, HuggingFace) and vocabulary.special_tokens == "match"


def may_start_with(vocabulary: seqio.Vocabulary, bos_id: int) -> bool:
    """Whether this id at the start of a document is a BOS that the data spelled."""
    if not isinstance(vocabulary, HuggingFace) or not matches_special_tokens(vocabulary):
        return False
    return vocabulary.file.tokens.get(bos_id) in vocabulary.special_spellings


def start_id(vocabulary: seqio.Vocabulary) -> int:
    """The id that a decoder starts each document from.

    That is seqio's 0 where 0 is padding, as in T5, unless a Hugging Face tokenizer has a BOS.
    Otherwise it is the BOS, or else the EOS that the document before would end with.
    """
    if isinstance(vocabulary, HuggingFace) and vocabulary.bos_id is not None:
        return vocabulary.bos_id
    if token_at_zero(vocabulary) is None:
        return 0
    candidates = (vocabulary.bos_id, vocabulary.eos_id)
    return next((token_id for token_id in candidates if token_id not in (None, -1)), 0)


def added_start_id(vocabulary: seqio.Vocabulary) -> int | None:
    """The BOS, if the tokenizer itself would put one before a text."""
    if not isinstance(vocabulary, HuggingFace) or vocabulary.file.start_id is None:
        return None
    return vocabulary.bos_id if vocabulary.bos else vocabulary.file.start_id


def padding_id(vocabulary: seqio.Vocabulary) -> int:
    """The vocabulary's own, or else its EOS."""
    candidates = (vocabulary.pad_id, vocabulary.eos_id)
    return next((token_id for token_id in candidates if token_id not in (None, -1)), 0)


def describe(vocabulary: seqio.Vocabulary) -> str | None:
    """A line that gives the BOS and EOS in use; None if ids stand for no text."""
    if isinstance(vocabulary, seqio.PassThroughVocabulary):
        return None

    def spelled(token_id: int | None) -> str:
        if token_id is None or token_id < 0:
            return "none"
        piece = piece_of(vocabulary, token_id)
        return str(token_id) if piece is None else f"{token_id} {piece!r}"

    bos, eos = spelled(start_id(vocabulary)), spelled(vocabulary.eos_id)
    return f"Vocabulary {name_of(vocabulary)}: BOS {bos}, EOS {eos}"


def piece_of(vocabulary: seqio.Vocabulary, token_id: int) -> str | None:
    """An id's token as the tokenizer spells it; None for a vocabulary without such spellings."""
    if isinstance(vocabulary, HuggingFace):
        return vocabulary.pieces([token_id])[0]
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        is_known = 0 <= token_id < vocabulary.vocab_size
        return vocabulary.tokenizer.id_to_piece(token_id) if is_known else "?"
    return None


def warn_if_zero_is_a_token(output_features: Mapping[str, seqio.Feature]) -> None:
    """seqio's packer and converters take id 0 for padding, and drop tokens where it is not."""
    for feature in output_features.values():
        vocabulary = getattr(feature, "vocabulary", None)
        if (piece := token_at_zero(vocabulary)) is not None:
            _warn_once(name_of(vocabulary), piece)


def name_of(vocabulary: seqio.Vocabulary) -> str:
    """What the user calls a vocabulary."""
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return vocabulary.sentencepiece_model_file
    return getattr(vocabulary, "name", type(vocabulary).__name__)


def token_at_zero(vocabulary: seqio.Vocabulary) -> str | None:
    """The token of id 0, unless that id is padding."""
    is_sentence_piece = isinstance(vocabulary, seqio.SentencePieceVocabulary)
    if is_sentence_piece and vocabulary.tokenizer.pad_id() != 0:
        return piece_of(vocabulary, 0)
    if isinstance(vocabulary, HuggingFace) and vocabulary.pad_id != 0:
        return piece_of(vocabulary, 0)
    return None


@functools.cache
def _warn_once(name: str, piece: str) -> None:
    logging.warning(
        "Id 0 is the token %r in the vocabulary '%s', but seqio's feature converters take it for"
        " padding: they give it no loss, and lose tokens when packing. Give tasks.Loader one"
        " of seqio's own three, and not a subclass: it builds their features from lengths.",
        piece,
        name,
    )
