"""Decides how many examples each task of a mixture gives, and in which order they come.

A task earns *credit* at its rate, and gives an example for each whole unit. So it always has had
its share to within one, and a small rate is never starved.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tasks.core import randomness
from tasks.core.ranges import concatenated_ranges


@dataclasses.dataclass(frozen=True)
class Phase:
    """A stretch of training with one set of rates."""

    name: str
    start: float  # Examples delivered before it, by all hosts together.
    rates: dict[str, float]  # Each task's share of the examples.


@dataclasses.dataclass
class Schedule:
    """Draws through phases.

    Attributes:
        hosts: how many hosts each have a schedule of their own, and so a part of every phase.
        clock: how many examples have been drawn.
        credits: by task, from 0 to 1.
    """

    phases: Sequence[Phase]
    hosts: int
    seed: int
    clock: int = 0
    credits: dict[str, float] = dataclasses.field(default_factory=dict)

    def phase(self, ended: Collection[str]) -> tuple[Mapping[str, float], float] | None:
        """The rates of the first phase with something left to draw, and the clock at its end."""
        ends = [round(later.start / self.hosts) for later in self.phases[1:]]
        for phase, end in zip(self.phases, [*ends, math.inf], strict=True):
            rates = {name: rate for name, rate in phase.rates.items() if name not in ended}
            if self.clock < end and rates:
                return rates, end
            self.clock = max(self.clock, int(end)) if end < math.inf else self.clock
        return None

    def draw(self, rates: Mapping[str, float], examples: float) -> dict[str, int]:
        """Gives each task `examples` times its rate in credit, and returns what that pays for."""
        counts = {}
        for name, rate in rates.items():
            if name not in self.credits:
                self.credits[name] = float(randomness.uniform(1, self.seed, name)[0])
            count, self.credits[name] = divmod(self.credits[name] + rate * examples, 1)
            if count:
                counts[name] = int(count)
        return counts


def times(counts: np.ndarray, drawn: np.ndarray, *labels: randomness.Label) -> np.ndarray:
    """When, from 0 to 1, each example of a round comes. They are listed task after task.

    A task's k-th draw of n falls at random within the k-th n-th of the round. `counts` says how
    many of its `drawn` it could give.
    """
    turns = concatenated_ranges(np.zeros_like(counts), counts)
    return (turns + randomness.uniform(len(turns), *labels)) / np.repeat(drawn, counts)
