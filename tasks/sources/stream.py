"""A source's pieces as a `Stream`, so that `tf.train.Checkpoint` can save a dataset of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tasks.core.chunks import Chunk


class PieceStream:
    """The state is `[piece, examples taken of it]`. Resuming reads that piece from its start."""

    def __init__(
        self, pieces: Sequence[Any], read: Callable[[Any], Iterator[Chunk]], state: list[int] | None
    ) -> None:
        self._state = state or [0, 0]
        self._chunks = self._read_from(pieces, read, *self._state)
        self._rest: Chunk | None = None

    def take(self, limit: int) -> Chunk | None:
        if self._rest is None or not self._rest.num_rows:
            self._state, self._rest = next(self._chunks, (self._state, None))
        if self._rest is None:
            return None
        part = self._rest.slice(0, min(limit, self._rest.num_rows))
        self._rest = self._rest.slice(part.num_rows)
        self._state = [self._state[0], self._state[1] + part.num_rows]
        return part

    def state(self) -> list[int]:
        return self._state

    @staticmethod
    def _read_from(
        pieces: Sequence[Any], read: Callable[[Any], Iterator[Chunk]], first: int, taken: int
    ) -> Iterator[tuple[list[int], Chunk]]:
        """Each chunk that is still to come, with the state before it."""
        for number in range(first, len(pieces)):
            seen = 0
            for chunk in read(pieces[number]):
                skipped = max(0, taken - seen) if number == first else 0
                if skipped < chunk.num_rows:
                    yield [number, seen + skipped], chunk.slice(skipped)
                seen += chunk.num_rows
