"""Counts the code points of texts, and of what sequences of ids decode to.

Decoding costs more than half as much as tokenizing, so lengths are summed from a table of
pieces wherever that is exact, and only the other rows are decoded.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
import seqio
from sentencepiece import sentencepiece_model_pb2

from tasks.bridge import seqio_private
from tasks.core import chunks
from tasks.core.ranges import offsets_of
from tasks.vocabularies import tokenizers_library
from tasks.vocabularies.byte import FIRST_BYTE_ID
from tasks.vocabularies.hugging_face import HuggingFace
from tasks.vocabularies.tokenizer_json import TokenizerJson

_Decode = Callable[[np.ndarray], int]


def in_texts(texts: pa.Array) -> int:
    """The code points in a column of UTF-8 strings, however nested."""
    flat, _ = chunks.unnest(texts)
    return pc.sum(pc.utf8_length(flat.view(pa.large_string()))).as_py() or 0


def in_ids(vocabulary: seqio.Vocabulary, column: pa.Array) -> int | None:
    """The code points of each row's `vocabulary.decode`, summed; None if ids stand for no text."""
    if isinstance(vocabulary, seqio.PassThroughVocabulary):
        return None
    ids, offsets = chunks.rows(column)
    if len(ids) and ids.min() < 0:
        ids = np.abs(ids)  # T5 marks a target by its sign, and seqio counts it all the same.

    def decode(row: np.ndarray) -> int:
        return len(vocabulary.decode(row.tolist()))

    pieces = _pieces_of(vocabulary)
    if pieces is None:
        return sum(
            decode(ids[start:stop]) for start, stop in zip(offsets[:-1], offsets[1:], strict=True)
        )
    return _sum_pieces(pieces, ids, offsets, vocabulary.eos_id, decode)


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """Per id; the last entry stands for every id past the vocabulary."""

    width: np.ndarray  # Code points that the id adds to a text.
    opening: np.ndarray | None  # Code points of the id alone, 0 if it leaves the text unopened.
    # If an id may be part of a character: finds the rows that are not UTF-8, given ids and offsets.
    broken: Callable[[np.ndarray, np.ndarray], np.ndarray] | None


def _pieces_of(vocabulary: seqio.Vocabulary) -> _Pieces | None:
    if seqio_private.decodes_like(vocabulary, seqio.ByteVocabulary):
        return _byte_pieces()
    if seqio_private.decodes_like(vocabulary, seqio.SentencePieceVocabulary):
        return _sentence_pieces(vocabulary.sp_model)
    if isinstance(vocabulary, HuggingFace) and vocabulary.file.decoder == "Metaspace":
        return _metaspace_pieces(vocabulary.file)
    if isinstance(vocabulary, HuggingFace) and vocabulary.file.decoder == "ByteLevel":
        return _byte_level_pieces(vocabulary.file)
    return None


@functools.cache
def _byte_level_pieces(file: TokenizerJson) -> _Pieces:
    # A byte-level tokenizer spells a printable byte as itself,
    # and the n-th of the others as U+0100 + n.
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    byte_of = np.r_[:256, unprintable, 0xFF].astype(np.uint8)
    byte_of[unprintable] = 0xFF
    # An added token and the id past the last get broken UTF-8, so that their rows are decoded.
    ordinary = {i: token for i, token in file.tokens.items() if i not in file.added_ids}
    tokens = [ordinary.get(i) or " " for i in range(file.size + 1)]
    data = byte_of.take(np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4"), mode="clip")
    offsets = offsets_of(_lengths(tokens))
    spelling = chunks.from_text_bytes(data, offsets)
    width = chunks.count_per_row(_starts_character(data), offsets).astype(np.int32)
    return _Pieces(width, None, functools.partial(_broken_by_parts, spelling, _not_utf8(spelling)))


def _broken_by_parts(
    spelling: pa.Array, is_part: np.ndarray, ids: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Most tokens are whole characters, so only the runs of the others need to be spelled out."""
    places = np.flatnonzero(is_part.take(ids, mode="clip"))
    rows = np.searchsorted(offsets, places, side="right") - 1
    starts = np.flatnonzero(np.diff(places + rows, prepend=-2) > 1)
    runs = chunks.grouped(
        spelling.take(np.minimum(ids[places], len(spelling) - 1)), np.append(starts, len(places))
    )
    return rows[starts[_not_utf8(runs)]]


def _broken_by_bytes(byte: np.ndarray, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """`byte` is what each id stands for, or "x" for a piece of whole characters."""
    return np.flatnonzero(_not_utf8(chunks.from_text_bytes(byte.take(ids, mode="clip"), offsets)))


@functools.cache
def _metaspace_pieces(file: TokenizerJson) -> _Pieces:
    decode = tokenizers_library.tokenizer(file).decode
    unknown = file.role_ids["unk"]
    rows = [*([i] for i in range(file.size)), [] if unknown is None else [unknown]]
    opening = _lengths(map(decode, rows))
    word = int(opening.argmax())
    width = _lengths(decode([word, *row]) for row in rows) - opening[word]
    return _Pieces(width, opening, None)


def _starts_character(byte: np.ndarray) -> np.ndarray:
    return (byte & 0xC0) != 0x80


@functools.cache
def _byte_pieces() -> _Pieces:
    byte = np.full(FIRST_BYTE_ID + 257, ord("x"), np.uint8)
    byte[FIRST_BYTE_ID:-1] = np.arange(256)
    width = np.zeros(len(byte), np.uint8)
    width[FIRST_BYTE_ID:-1] = _starts_character(byte[FIRST_BYTE_ID:-1])
    return _Pieces(width, None, functools.partial(_broken_by_bytes, byte))


@functools.cache
def _sentence_pieces(model_bytes: bytes) -> _Pieces | None:
    model = sentencepiece_model_pb2.ModelProto.FromString(model_bytes)  # type: ignore[attr-defined]
    if (
        model.denormalizer_spec.precompiled_charsmap
        or model.trainer_spec.treat_whitespace_as_suffix
    ):
        return None
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model_bytes)
    unknown = tokenizer.unk_id()
    ids = [*range(len(model.pieces)), unknown]
    # The tokenizer is asked, not imitated: it drops spaces at the start of a text,
    # by several rules.
    opening = _lengths(tokenizer.decode([[i] for i in ids], num_threads=1))
    width = (
        _lengths(tokenizer.decode([[unknown, i] for i in ids], num_threads=1)) - opening[unknown]
    )
    if not opening[unknown]:
        return None
    if not model.trainer_spec.byte_fallback:
        return _Pieces(width, opening, None)
    byte = np.full(len(ids), ord("x"), np.uint8)
    for i, piece in enumerate(model.pieces):
        if piece.type == piece.BYTE:
            byte[i] = int(piece.piece[1:-1], 16)
            width[i], opening[i] = _starts_character(byte[i]), 0
    return _Pieces(width, opening, functools.partial(_broken_by_bytes, byte))


def _lengths(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(len, texts), np.int32)


def _sum_pieces(
    pieces: _Pieces, ids: np.ndarray, offsets: np.ndarray, eos_id: int | None, decode: _Decode
) -> int:
    starts, stops = offsets[:-1], offsets[1:]
    widths = pieces.width.take(ids, mode="clip")
    # Rows that the table gets wrong: those that go on after an EOS, or hold broken UTF-8.
    odd = np.zeros(len(starts), bool)
    ends = np.flatnonzero(ids == eos_id)
    rows = np.searchsorted(offsets, ends, side="right") - 1
    odd[rows[ends + 1 < stops[rows]]] = True
    if pieces.broken:
        odd[pieces.broken(ids, offsets)] = True
    total = int(widths.sum(dtype=np.int64))
    for start, stop in zip(starts[odd], stops[odd], strict=True):
        total += decode(ids[start:stop]) - int(widths[start:stop].sum(dtype=np.int64))
    if pieces.opening is None:
        return total

    # A text loses its leading spaces, so correct each row up to its first piece that shows.
    plain = ~odd & (stops > starts)
    starts, stops = starts[plain], stops[plain]
    opening = pieces.opening.take(ids[starts], mode="clip")
    total += int((opening - widths[starts])[opening > 0].sum())
    starts, stops = starts[opening == 0], stops[opening == 0]
    heads: collections.Counter[tuple[int, ...]] = collections.Counter()
    shows = pieces.opening.take(ids[np.minimum(starts + 1, stops - 1)], mode="clip") > 0
    heads.update(zip(ids[starts[shows]].tolist(), ids[starts[shows] + 1].tolist(), strict=True))
    heads.update(
        tuple(ids[start:stop].tolist())
        for start, stop in zip(starts[~shows], stops[~shows], strict=True)
    )
    for head, count in heads.items():
        total += count * (decode(np.array(head)) - int(pieces.width.take(head, mode="clip").sum()))
    return total


def _not_utf8(texts: pa.Array) -> np.ndarray:
    if chunks.is_utf8(texts):
        return np.zeros(len(texts), bool)
    return np.array([text.decode(errors="ignore").encode() != text for text in texts.to_pylist()])
