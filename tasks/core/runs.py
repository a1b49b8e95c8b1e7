"""An order of examples, held as *runs* of consecutive numbers, which take little room."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tasks.core import randomness
from tasks.core.ranges import concatenated_ranges, middles, offsets_of


@dataclasses.dataclass(frozen=True)
class Runs:
    """The first number of each run, and how many it has."""

    firsts: np.ndarray
    counts: np.ndarray

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """How many examples come before each run, and how many there are."""
        return offsets_of(self.counts)

    @property
    def total(self) -> int:
        """How many examples there are."""
        return int(self.offsets[-1])

    def numbers(self) -> np.ndarray:
        """Every example's, in order."""
        return concatenated_ranges(self.firsts, self.counts)

    def select(self, which: np.ndarray | slice) -> "Runs":
        """These runs in this order."""
        return Runs(self.firsts[which], self.counts[which])

    def between(self, start: int, stop: int) -> "Runs":
        """The examples from the place `start` on, up to `stop`."""
        low = np.searchsorted(self.offsets, start, side="right") - 1
        high = np.searchsorted(self.offsets, stop) if start < stop else low
        edges = np.clip(self.offsets[low : high + 1], start, stop)
        return Runs(self.firsts[low:high] + edges[:-1] - self.offsets[low:high], np.diff(edges))

    def cut_into(self, count: int) -> "Runs":
        """The same order in at least `count` runs, if there are so many examples."""
        if len(self.counts) >= count:
            return self
        size = max(1, self.total // count)
        parts = -(-self.counts // size)
        skipped = concatenated_ranges(np.zeros_like(parts), parts) * size
        counts = np.minimum(np.repeat(self.counts, parts) - skipped, size)
        return Runs(np.repeat(self.firsts, parts) + skipped, counts)

    def dealt(self, hands: int, *labels: randomness.Label) -> "Runs":
        """One hand after another. Of every `hands` neighbouring runs each gets one, at random.

        So each hand is an even sample of the whole, however the data is sorted.
        """
        count = len(self.counts)
        hands = max(1, min(hands, count))
        keys = randomness.keys(-(-count // hands) * hands, *labels).reshape(-1, hands)
        order = (np.argsort(keys) + np.arange(0, keys.size, hands)[:, None]).T.ravel()
        return self.select(order[order < count])


def chained(parts: Sequence[Runs]) -> Runs:
    """One after another."""
    firsts = np.concatenate([part.firsts for part in parts])
    return Runs(firsts, np.concatenate([part.counts for part in parts]))


def interleaved(parts: Sequence[Runs]) -> Runs:
    """Each part in its own order, and spread evenly over the whole."""
    places = np.concatenate([middles(part.counts) for part in parts])
    return chained(parts).select(np.argsort(places, kind="stable"))
