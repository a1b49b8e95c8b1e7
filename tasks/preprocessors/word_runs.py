"""Finds the texts that share a run of words with some others, whatever their case and punctuation.

A word is a stretch of letters and digits. Apostrophes, accents and invisible characters within it
are ignored. In a script without spaces each character is a word, or a part of one.
"""

import dataclasses
import functools
import unicodedata
from collections.abc import Iterable
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import chunks

# A text of fewer words matches nothing: common phrases would drop much that is innocent.
FEWEST_WORDS = 8

# Lengths count quarters of a word.
_QUARTERS = 4
_UNSPACED = {
    r"\p{Han}": 4,
    r"[\p{Hiragana}\p{Katakana}]": 2,
    r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]": 1,
}
_IGNORED = r"[\p{M}'’‘ʼ\x{AD}\x{200C}\x{200D}\x{2060}\x{FEFF}]"
_CODE_POINTS = 0x32400  # No later one is a letter.
_BITS_PER_RUN = 32


@dataclasses.dataclass(frozen=True)
class WordRuns:
    """The hashes of all runs of some texts, sorted. Those of their first few words are `starts`."""

    words: int
    hashes: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, columns: Iterable[pa.Array], words: int) -> Self:
        """The runs of `words` words in columns of strings, and the shorter strings whole."""
        from tasks.preprocessors import word_kernels

        found = [np.zeros((0, 2), np.uint64)]
        for column in columns:
            found.append(word_kernels.runs_in(*chunks.text_bytes(column), *_arguments(words)))
        hashes, starts = np.concatenate(found).T
        return cls(words, np.unique(hashes), np.unique(starts))

    def found_in(self, texts: pa.Array) -> np.ndarray:
        """For each string, whether it holds one of the runs."""
        from tasks.preprocessors import word_kernels

        data, offsets = chunks.text_bytes(texts)
        return word_kernels.hold_a_run(
            data, offsets, *_arguments(self.words), self._start_bits, self.hashes
        )

    @functools.cached_property
    def _start_bits(self) -> np.ndarray:
        """Rules out most words with one look."""
        bits = np.zeros(1 << int(len(self.starts) * _BITS_PER_RUN // 8).bit_length(), np.uint8)
        places = (self.starts >> np.uint64(20)) % np.uint64(8 * len(bits))
        np.bitwise_or.at(bits, places // np.uint64(8), np.uint8(1) << (places % 8).astype(np.uint8))
        return bits


def _arguments(words: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    return *_characters(), min(words, FEWEST_WORDS) * _QUARTERS, words * _QUARTERS


@functools.cache
def _characters() -> tuple[np.ndarray, np.ndarray]:
    """By code point: its kind, and what it does to a word's hash, as a factor and a summand."""
    from tasks.preprocessors import word_kernels

    points = [" " if 0xD800 <= point < 0xE000 else chr(point) for point in range(_CODE_POINTS)]
    column = pa.array(points)

    def matching(pattern: str) -> np.ndarray:
        return pc.match_substring_regex(column, pattern).to_numpy(zero_copy_only=False)

    is_letter, is_ignored = matching(r"[\p{L}\p{N}]"), matching(_IGNORED)
    kinds = np.where(is_letter, word_kernels.LETTER, word_kernels.SEPARATOR).astype(np.int8)
    for script, quarters in _UNSPACED.items():
        kinds[is_letter & matching(script)] = quarters
    kinds[is_ignored] = word_kernels.IGNORED
    effects = np.stack(
        [np.full(_CODE_POINTS, word_kernels.LETTER_BASE), np.arange(_CODE_POINTS)], 1
    )
    effects = effects.astype(np.uint64)
    for point in np.flatnonzero(is_letter).tolist():
        folded = unicodedata.normalize(
            "NFKD", unicodedata.normalize("NFKD", points[point]).casefold()
        )
        if folded != points[point]:
            factor, summand = 1, 0
            for part in (ord(each) for each in folded if not is_ignored[ord(each)]):
                factor *= word_kernels.LETTER_BASE
                summand = summand * word_kernels.LETTER_BASE + part
            effects[point] = factor % 2**64, summand % 2**64
    return kinds, effects
