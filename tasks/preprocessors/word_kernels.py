"""The loops of `word_runs`. Importing this imports Numba, so only a running build does.

A run's hash is a polynomial in its words' hashes, so it follows from two sums over the text.
"""

import numpy as np

from tasks.core.compiling import compiled

# The kinds of character. One above 0 stands alone, as that many quarters of a word.
SEPARATOR, LETTER, IGNORED = 0, -1, -2
LETTER_BASE = 0x100000001B3
_WORD_BASE = np.uint64(0x9E3779B97F4A7C15)


@compiled
def runs_in(
    data: np.ndarray,
    offsets: np.ndarray,
    kinds: np.ndarray,
    effects: np.ndarray,
    shortest: int,
    longest: int,
) -> np.ndarray:
    """For each run of the length `longest`, or shorter text: its hash, and that of its start."""
    sums, lengths, powers = _room(offsets, longest)
    found = np.empty((len(data) + 1, 2), np.uint64)
    count = 0
    for text in range(len(offsets) - 1):
        words = _words(data[offsets[text] : offsets[text + 1]], kinds, effects, sums, lengths)
        wanted, early, stop = max(min(longest, lengths[words]), shortest), 0, 0
        for first in range(words):
            if lengths[words] - lengths[first] < wanted:
                break
            while lengths[early] - lengths[first] < shortest:
                early += 1
            while lengths[stop] - lengths[first] < wanted:
                stop += 1
            found[count, 0] = sums[stop] - sums[first] * powers[stop - first]
            found[count, 1] = sums[early] - sums[first] * powers[early - first]
            count += 1
    return found[:count].copy()


@compiled
def hold_a_run(
    data: np.ndarray,
    offsets: np.ndarray,
    kinds: np.ndarray,
    effects: np.ndarray,
    shortest: int,
    longest: int,
    start_bits: np.ndarray,
    hashes: np.ndarray,
) -> np.ndarray:
    """For each text, whether some stretch of its words has one of the sorted `hashes`."""
    sums, lengths, powers = _room(offsets, longest)
    holds = np.zeros(len(offsets) - 1, np.bool_)
    mask = np.uint64(8 * len(start_bits) - 1)
    for text in range(len(holds)):
        words = _words(data[offsets[text] : offsets[text + 1]], kinds, effects, sums, lengths)
        early = 0
        for first in range(words):
            if holds[text] or lengths[words] - lengths[first] < shortest:
                break
            while lengths[early] - lengths[first] < shortest:
                early += 1
            bit = (sums[early] - sums[first] * powers[early - first]) >> np.uint64(20) & mask
            stop = (
                early if start_bits[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & 1 else words + 1
            )
            while stop <= words and lengths[stop - 1] - lengths[first] < longest:
                run = sums[stop] - sums[first] * powers[stop - first]
                place = np.searchsorted(hashes, run)
                holds[text] |= place < len(hashes) and hashes[place] == run
                stop += 1
    return holds


@compiled
def _room(offsets: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    most = 2
    for text in range(len(offsets) - 1):
        most = max(most, offsets[text + 1] - offsets[text] + 2)
    powers = np.ones(min(longest, most) + 1, np.uint64)
    for power in range(1, len(powers)):
        powers[power] = powers[power - 1] * _WORD_BASE
    return np.zeros(most, np.uint64), np.zeros(most, np.int64), powers


@compiled
def _words(
    text: np.ndarray, kinds: np.ndarray, effects: np.ndarray, sums: np.ndarray, lengths: np.ndarray
) -> int:
    """Writes the hash and the length of the text up to each word, and returns how many it has."""
    count, at, word = 0, 0, np.uint64(0)
    while at <= len(text):
        point = int(text[at]) if at < len(text) else 0
        at += 1
        if point >= 0x80:
            more = 1 + (point >= 0xE0) + (point >= 0xF0)
            point &= 0x3F >> more
            for _ in range(min(more, len(text) - at)):
                point, at = point << 6 | text[at] & 0x3F, at + 1
            point = point if point < len(kinds) else 0
        kind = kinds[point]
        if kind == LETTER:
            word = word * effects[point, 0] + effects[point, 1]
        elif kind != IGNORED:
            if word:
                count, word = _add(word, 4, count, sums, lengths), np.uint64(0)
            if kind != SEPARATOR:
                count = _add(effects[point, 1], kind, count, sums, lengths)
    return count


@compiled
def _add(word: np.uint64, length: int, count: int, sums: np.ndarray, lengths: np.ndarray) -> int:
    mixed = (word ^ word >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    sums[count + 1] = sums[count] * _WORD_BASE + (mixed ^ mixed >> np.uint64(32))
    lengths[count + 1] = lengths[count] + length
    return count + 1
