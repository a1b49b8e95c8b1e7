"""Sentinels are the ids that span corruption puts in place of spans. They end a vocabulary."""

from collections.abc import Callable

import seqio


def count_at_end(size: int, piece_of: Callable[[int], str | None]) -> int:
    """How many of the last pieces are T5's or mT5's sentinels, in falling order."""
    count = 0
    while count < size:
        piece = piece_of(size - 1 - count) or ""
        if piece.removeprefix("▁") != f"<extra_id_{count}>":
            break
        count += 1
    return count


def count_in(vocabulary: seqio.Vocabulary) -> int:
    """How many sentinels a vocabulary has. seqio's `extra_ids` leaves out a model's own."""
    if not isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return vocabulary.extra_ids
    own = count_at_end(vocabulary.vocab_size, vocabulary.tokenizer.id_to_piece)
    return max(own, vocabulary.extra_ids)
