"""Hands out a stream's groups a step at a time, while a thread prepares the next group."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from tasks.batching import padding
from tasks.batching.datasets import Batch
from tasks.batching.groups import Batcher, Begun, Group, Origin
from tasks.mixing.stream import MixedStream


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a loader stands between two steps. The counts have a row for each task."""

    stream: dict[str, Any]  # A `MixPosition`, after the group.
    group: Begun | None
    drawn: np.ndarray  # The `COUNTS` of all groups so far, whole.
    delivered: np.ndarray


class _Place(NamedTuple):
    group: Group
    slot: int
    drawn: np.ndarray
    delivered: np.ndarray  # Before the group's `first_slot`.


class Step(NamedTuple):
    """This host's slots of one step."""

    stretches: list[tuple[Group, slice]]
    empty_slots: int  # The last step of a finite stream is filled, so that every host takes it.
    end: _Place

    def batch(self) -> Batch:
        """Its arrays."""
        parts = [group.rows(own) for group, own in self.stretches]
        empty = [self.end.group.empty_rows(self.empty_slots)] if self.empty_slots else []
        return padding.joined_rows(parts + empty)

    def origins(self) -> list[list[Origin]]:
        """For each row, those of its examples."""
        rows = [row for group, own in self.stretches for row in group.origins(own)]
        return rows + [[] for _ in range(self.empty_slots * self.end.group.empty_height())]


class Feed:
    """After an error it gives nothing more, and a new one must start from its `progress`."""

    def __init__(
        self, batcher: Batcher, stream: MixedStream, start: Progress, counts_own_slots: bool
    ) -> None:
        self._batcher, self._start, self._counts_own_slots = batcher, start, counts_own_slots
        self._fetches = threading.Event()
        groups = batcher.groups(stream, start.group)
        self._groups = _prefetched(groups, stream, self._fetches)
        self._place: _Place | None = None

    def next_step(self, fetches: bool) -> Step | None:
        """`progress` stays before the step until it is `accept`ed.

        `fetches` says whether the tokens of the next groups are likely to be needed.
        """
        if fetches != self._fetches.is_set():
            self._fetches.set() if fetches else self._fetches.clear()
        place, wanted = self._place, self._batcher.slots_per_step
        stretches, missing = [], self._batcher.slots_per_batch
        while wanted:
            if place is None or place.slot == place.group.slots:
                if (group := next(self._groups, None)) is None:
                    break
                place = self._entered(group, place)
            stop = min(place.slot + wanted, place.group.slots)
            own = place.group.own(place.slot, stop)
            if own.start < own.stop:
                stretches.append((place.group, own))
            wanted, missing = wanted - (stop - place.slot), missing - (own.stop - own.start)
            place = _Place(place.group, stop, place.drawn, place.delivered)
        if place is None or wanted == self._batcher.slots_per_step:
            return None
        return Step(stretches, missing, place)

    def accept(self, step: Step) -> None:
        """Moves past the step that `next_step` gave last."""
        self._place = step.end

    def progress(self) -> Progress:
        """The same on all hosts that share the stream, unless it counts its own slots."""
        if (place := self._place) is None:
            return self._start
        begun = place.group.begun(place.slot) if place.slot < place.group.slots else None
        return Progress(place.group.following, begun, place.drawn, self.delivered())

    def delivered(self) -> np.ndarray:
        """That part of `progress`."""
        return self._delivered_at(self._place)

    def close(self) -> None:
        """Ends the thread."""
        self._groups.close()

    def _delivered_at(self, place: _Place | None) -> np.ndarray:
        if place is None:
            return self._start.delivered
        group = place.group
        return place.delivered + group.counts(group.first_slot, place.slot, self._counts_own_slots)

    def _entered(self, group: Group, before: _Place | None) -> _Place:
        drawn = before.drawn if before else self._start.drawn
        if before or not self._start.group:
            drawn = drawn + group.counts(0, group.slots)
        return _Place(group, group.first_slot, drawn, self._delivered_at(before))


def _prefetched(
    groups: Iterator[Group], stream: MixedStream, fetches: threading.Event
) -> Generator[Group, None, None]:
    """A generator, so that dropping it ends its thread."""

    def prepare() -> Group | None:
        group = next(groups, None)
        if group and fetches.is_set() and not stream.is_closed:
            group.fetch()
        return group

    pool = concurrent.futures.ThreadPoolExecutor(1, "taskcache-loader")
    try:
        pending = pool.submit(prepare)
        while (group := pending.result()) is not None:
            pending = pool.submit(prepare)
            yield group
    finally:
        stream.is_closed = True  # Nobody will ask for the group that is being filled.
        # The garbage collector may get here on the pool's own thread, which cannot wait for itself,
        # or at exit, when other modules' names are gone.
        try:  # noqa: SIM105
            pool.shutdown()
        except RuntimeError:
            pass
