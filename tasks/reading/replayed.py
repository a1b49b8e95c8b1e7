"""The examples of a tf.data pipeline, in its own order. Resuming skips those that came before."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tasks.bridge import tf_data, tf_private
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.reading import windows
from tasks.reading.windows import Line, Place, Window


@dataclasses.dataclass
class ReplayedWindows:
    """`Windows` of the dataset that `make(epochs)` gives, which must be the same each time.

    `epochs` is how many a migrated state had finished, and otherwise 0.
    """

    make: Callable[[int], tf.data.Dataset]
    seed: int

    def __post_init__(self) -> None:
        self._next_place: Place | None = None
        self._coming: Iterator[Chunk] = iter(())

    def first(self) -> Place:
        return {"epoch": 0, "example": 0}

    def read(self, place: Place) -> Window | None:
        if place != self._next_place:
            with tf_private.own_seeds(for_unseeded_ops=self.seed) as noise:
                rest = self.make(place["epoch"]).skip(place["example"])
            self._coming = tf_data.to_chunks(tf_data.on_own_threads(rest, in_order=bool(noise)))
        self._next_place = None
        if (examples := next(self._coming, None)) is None:
            return None
        self._next_place = {**place, "example": place["example"] + examples.num_rows}
        return Window(examples, place, self._next_place, epoch=0, seed=0)

    def with_appended(self, place: Place) -> None:
        return None

    def empty(self) -> Chunk:
        return chunks.NOTHING

    def origins(self, origins: np.ndarray) -> list[Line]:
        return [(None, None)] * len(origins)

    def fetcher(self, outline: Chunk) -> Callable[[Chunk], Chunk]:
        return windows.is_fetched
