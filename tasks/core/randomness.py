"""Random numbers as a pure function of some labels, such as (seed, host, epoch).

NumPy does not promise that its generators give the same numbers in the next release. Saved
positions and rebuilt caches need that, so this is SplitMix64 over a counter.
"""

import hashlib

import numpy as np

Label = int | str


def seed_of(*labels: Label) -> int:
    """A 63-bit number that differs whenever a label does."""
    text = "\0".join(map(str, labels))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def scramble(values: np.ndarray) -> np.ndarray:
    """Maps uint64 to uint64, one to one, so that near inputs give unrelated outputs."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keys(count: int, *labels: Label) -> np.ndarray:
    """`count` distinct uint64, spread evenly."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return scramble(steps + np.uint64(seed_of(*labels)))


def uniform(count: int, *labels: Label) -> np.ndarray:
    """`count` floats in [0, 1)."""
    return (keys(count, *labels) >> np.uint64(11)) / 2.0**53


def permutation(count: int, *labels: Label) -> np.ndarray:
    """The numbers below `count`, shuffled."""
    return np.argsort(keys(count, *labels)) if count > 1 else np.arange(count)
