"""Decides which task each example of a mixture comes from.

Draws come in rounds. By the end of each round every task has had its planned number of draws,
to within one, so a small rate is never starved; and any round can be computed on its own.
"""

import numpy as np

from tasks.core import chunks, randomness

ROUND = 4096


def draws(rates: np.ndarray, number: int, length: float, seed: int) -> np.ndarray:
    """The tasks of one round, as indexes into `rates`.

    Args:
        rates: each task's share of the examples; they sum to 1.
        number: the round, counted from 0.
        length: how many draws there are in all rounds together; may be infinite.
        seed: differs between hosts, which would otherwise draw the same task at the same time.
    """
    head_start = randomness.uniform(len(rates), seed, "head start")
    before, after = (
        np.floor(rates * min(edge * ROUND, length) + head_start) for edge in (number, number + 1)
    )
    counts = (after - before).astype(np.int64)
    tasks = np.repeat(np.arange(len(rates)), counts)
    # A task's k-th draw of n falls at random within the k-th n-th of the round.
    turns = np.arange(len(tasks)) - chunks.offsets_of(counts)[tasks]
    times = (turns + randomness.uniform(len(tasks), seed, number)) / counts[tasks]
    return tasks[np.argsort(times, kind="stable")]


class Schedule:
    """An endless series of draws through phases, which leaves out the tasks that have ended.

    The state is `[phase, round, draws taken of it, tasks left out of it, tasks that have ended]`.
    """

    def __init__(
        self, rates: np.ndarray, starts: list[float], seed: int, state: list | None = None
    ) -> None:
        """`rates` has a row for each phase; `starts` counts this host's draws before each."""
        self._rates, self._seed = rates, seed
        self._lengths = np.diff(np.round(starts), append=np.inf)
        saved: list = state or [0, 0, 0, [], []]
        self._phase, self._round, self._taken, left_out, ended = saved
        self._left_out: list[int] = list(left_out)
        self.ended: set[int] = set(ended)
        self._draws: np.ndarray | None = None

    def take(self, limit: int) -> np.ndarray | None:
        """At least one and at most `limit` draws;
        None once every task still to be drawn has ended.
        """
        while self._phase < len(self._rates) and len(self.ended) < self._rates.shape[1]:
            if self._draws is None:
                rates = self._rates[self._phase].copy()
                rates[self._left_out] = 0
                if not rates.any() or self._round * ROUND >= self._lengths[self._phase]:
                    self._phase, self._round = self._phase + 1, 0
                    continue
                seed = randomness.seed_of(self._seed, self._phase)
                self._draws = draws(
                    rates / rates.sum(), self._round, self._lengths[self._phase], seed
                )
            part = self._draws[self._taken : self._taken + limit]
            self._taken += len(part)
            if len(part):
                return part
            self._round, self._taken, self._left_out, self._draws = (
                self._round + 1,
                0,
                sorted(self.ended),
                None,
            )
        return None

    def state(self) -> list:
        """JSON from which a new schedule goes on."""
        return [self._phase, self._round, self._taken, self._left_out, sorted(self.ended)]
