"""Mixes the streams of some tasks, a *round* at a time.

A round is defined by where each task stood and how much it gave. So it can be made again without
the rates, and a change of rates or tasks takes effect with the next.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.mixing import schedule
from tasks.mixing.schedule import Phase, Schedule
from tasks.reading.sizes import Sizes
from tasks.reading.stream import Part, Position, TaskStream, no_examples

_FIRST_DRAW, _MOST_GROWTH, _FULL_ENOUGH = 16, 31, 0.9

_Parts = dict[str, list[Part]]


class Draw(NamedTuple):
    """One task's part in a round."""

    position: Position  # Before the round.
    examples: int
    drawn: int  # More than `examples` if the task ended.


@dataclasses.dataclass(frozen=True)
class Round:
    """Its examples are numbered task after task, in the order of `draws`."""

    number: int
    draws: dict[str, Draw]
    parts: _Parts
    order: np.ndarray  # The numbers of those that are delivered.


@dataclasses.dataclass(frozen=True)
class MixPosition:
    """Where a mixture stands between two rounds. It is JSON once it is a dict."""

    rounds: int = 0
    clock: int = 0
    credits: dict[str, float] = dataclasses.field(default_factory=dict)
    tasks: dict[str, Position] = dataclasses.field(default_factory=dict)
    ended: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class MixedStream:
    """Tasks are opened when they are first drawn: of thousands, a first batch needs few.

    Attributes:
        open_task: gives the stream of a task from a position on.
        hosts: as for `Schedule`.
        is_closed: set it from any thread to cut a round short, which is then of no use.
    """

    open_task: Callable[[str, Position | None], TaskStream]
    phases: Sequence[Phase]
    hosts: int
    seed: int
    stop_on_empty: bool
    sizes: Sizes
    start: dataclasses.InitVar[MixPosition]
    is_closed: bool = False

    def __post_init__(self, start: MixPosition) -> None:
        credits = dict(start.credits)
        self._schedule = Schedule(self.phases, self.hosts, self.seed, start.clock, credits)
        self.rounds, self._positions = start.rounds, dict(start.tasks)
        self._ended = set(start.ended)
        self._streams: dict[str, TaskStream] = {}

    def position(self) -> dict[str, Any]:
        """A `MixPosition` as JSON."""
        clock, credits = self._schedule.clock, dict(self._schedule.credits)
        tasks = dict(self._positions)
        return vars(MixPosition(self.rounds, clock, credits, tasks, sorted(self._ended)))

    def read(self) -> Chunk | None:
        """The examples of the next round, for tasks that are not in outline."""
        made = self.next_round(self.sizes.round_tokens, self.sizes.round_examples)
        if made is None:
            return None
        parts = [part.examples() for parts in made.parts.values() for part in parts]
        return chunks.take(chunks.concat(parts), made.order)

    def next_round(self, tokens: int, most_examples: int) -> Round | None:
        """A round of about this many tokens, within one phase. None after the last."""
        while not (self._ended and self.stop_on_empty) and not self.is_closed:
            if (phase := self._schedule.phase(self._ended)) is None:
                break
            draws, parts = self._fill(*phase, tokens, most_examples)
            if self._ended and self.stop_on_empty:
                draws, parts = self._cut_at_first_end(draws)
            made = Round(self.rounds, draws, parts, self._order(self.rounds, draws))
            self.rounds += 1
            if len(made.order):
                return made
        return None

    def round_again(self, draws: Mapping[str, Draw], left_out: np.ndarray) -> Round:
        """The last round before `start`, without the examples that are marked in `left_out`."""
        parts, order = self._taken_again(draws), self._order(self.rounds - 1, draws)
        return Round(self.rounds - 1, dict(draws), parts, order[~left_out[order]])

    def _fill(
        self, rates: Mapping[str, float], end: float, tokens: int, most_examples: int
    ) -> tuple[dict[str, Draw], _Parts]:
        """Draws in growing steps, since the size of the examples shows only as they come."""
        draws: dict[str, Draw] = {}
        parts: _Parts = {}
        examples, wanted = 0, min(_FIRST_DRAW, most_examples)
        while wanted > 0 and (live := sum(r for n, r in rates.items() if n not in self._ended)):
            wanted = int(min(wanted, end - self._schedule.clock))
            self._schedule.clock += wanted
            # A task that has ended keeps its draws, so that its last examples keep their pace.
            for name, count in self._schedule.draw(rates, wanted / live).items():
                position, before, drawn = draws.get(name) or Draw(self._begin(name), 0, 0)
                taken = 0
                if name not in self._ended:
                    taken = self._take(name, count, parts.setdefault(name, []))
                    self._positions[name] = self._streams[name].position()
                    self._schedule.clock -= count - taken
                    self._note_end(name, taken < count)
                draws[name] = Draw(position, before + taken, drawn + count)
                examples += taken
            filled = sum(part.tokens for each in parts.values() for part in each)
            is_stopped = self.is_closed or (self._ended and self.stop_on_empty)
            if is_stopped or filled >= _FULL_ENOUGH * tokens or self._schedule.clock >= end:
                break
            lacking = examples * (tokens - filled) // filled + 1 if filled else _FIRST_DRAW
            wanted = min(lacking, _MOST_GROWTH * max(1, examples), most_examples - examples)
        return dict(sorted(draws.items())), dict(sorted(parts.items()))

    def _begin(self, name: str) -> Position:
        """Readies a task for a new round, and tells where it stands."""
        if name not in self._streams:
            self._streams[name] = self.open_task(name, self._positions.get(name))
        self._streams[name].notice_appended()
        return self._streams[name].position()

    def _take(self, name: str, count: int, parts: list[Part]) -> int:
        """Adds up to `count` examples of a task to `parts`, and returns how many."""
        stream, taken = self._streams[name], 0
        while taken < count and not self.is_closed and (part := stream.take(count - taken)):
            taken += len(part)
            if parts and parts[-1].window is part.window:
                part = dataclasses.replace(part, start=parts.pop().start)
            parts.append(part)
        return taken

    def _note_end(self, name: str, has_ended: bool) -> None:
        if has_ended and not self.is_closed:
            if self._streams[name].request.num_epochs is None:
                raise no_examples(name)
            self._ended.add(name)

    def _cut_at_first_end(self, draws: dict[str, Draw]) -> tuple[dict[str, Draw], _Parts]:
        """The other tasks go back to there, so that a run that is given more goes on with them."""
        stop = min((draw.examples + 1) / draw.drawn for draw in draws.values())
        kept = {
            name: draw._replace(examples=min(draw.examples, round(stop * draw.drawn)))
            for name, draw in draws.items()
        }
        parts = self._taken_again(kept)
        self._positions |= {name: self._streams[name].position() for name in kept}
        return kept, parts

    def _taken_again(self, draws: Mapping[str, Draw]) -> _Parts:
        parts: _Parts = {name: [] for name in draws}
        for name, draw in draws.items():
            self._streams[name] = self.open_task(name, draw.position)
            if self._take(name, draw.examples, parts[name]) < draw.examples and not self.is_closed:
                raise TaskcacheError("It has fewer examples than when it was saved.", task=name)
        return parts

    def _order(self, number: int, draws: Mapping[str, Draw]) -> np.ndarray:
        counts = np.array([draw.examples for draw in draws.values()], np.int64)
        drawn = np.array([draw.drawn for draw in draws.values()], np.float64)
        return np.argsort(schedule.times(counts, drawn, self.seed, number), kind="stable")
