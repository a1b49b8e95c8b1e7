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

    def read(self) -> Chunk | None:
        self._state, chunk = next(self._chunks, (self._state, None))
        return chunk

    def state(self) -> list[int]:
        return self._state

    @staticmethod
    def _read_from(
        pieces: Sequence[Any], read: Callable[[Any], Iterator[Chunk]], first: int, taken: int
    ) -> Iterator[tuple[list[int], Chunk]]:
        """Each chunk that is still to come, with the state after it."""
        for number in range(first, len(pieces)):
            seen = 0
            for chunk in read(pieces[number]):
                skipped = max(0, taken - seen) if number == first else 0
                if skipped < chunk.num_rows:
                    yield [number, seen + chunk.num_rows], chunk.slice(skipped)
                seen += chunk.num_rows
