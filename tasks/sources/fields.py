"""Checks the values that a provider yields, and makes columns of them."""

import dataclasses
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.core.ranges import offsets_of
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.sources import lines

VALUES = "_values"


class BadValueError(Exception):
    """A value does not fit its type."""


@dataclasses.dataclass(frozen=True)
@stable_name("InputType")
class InputType:
    """One of `tasks.input_types`."""

    kind: str
    size: int  # The range of an integer, or the dimension of a vector.
    depth: int  # How many lists are around the plain type.

    def __post_init__(self) -> None:
        if self.kind != "text" and (not isinstance(self.size, numbers.Integral) or self.size < 1):
            raise TaskcacheError(
                f"The size of {self.kind} must be a whole number, 1 or more, but is {self.size!r}."
            )

    @property
    def _innermost(self) -> int:
        """The lists that one array stands for, since NumPy checks all their numbers at once."""
        return min(self.depth, 1) if self.kind in ("integer_value", "dense_vector") else 0

    def checked(self, value: Any, depth: int | None = None) -> Any:
        """A copy of the value, as lists of arrays, so that the generator may change its own."""
        depth = self.depth if depth is None else depth
        if depth > self._innermost:
            if (
                isinstance(value, str | bytes | Mapping)
                or not hasattr(value, "__len__")
                or getattr(value, "ndim", 1) == 0
            ):
                raise BadValueError(f"must be a list, but is {value!r:.60}")
            return [self.checked(item, depth - 1) for item in value]
        if self.kind == "text":
            return _text(value)
        if self.kind == "integer_value":
            return self._ids(value, depth)
        if self.kind == "dense_vector":
            floats = _floats(value, depth + 1)
            floats = floats.reshape(0, self.size) if depth and not len(floats) else floats
            if floats.shape[-1] != self.size:
                raise BadValueError(f"has the dimension {floats.shape[-1]}, not {self.size}")
            return floats
        if self.kind == "sparse_binary_vector":
            return self._places(sorted(value) if isinstance(value, set | frozenset) else value)
        try:
            pairs = [
                (place, number)
                for place, number in (value.items() if isinstance(value, Mapping) else value)
            ]
        except (TypeError, ValueError):
            raise BadValueError(
                f"must be a list of (place, value) pairs, but is {value!r:.60}"
            ) from None
        return self._places([place for place, _ in pairs]), _floats(
            [number for _, number in pairs], 1
        )

    def columns(self, name: str, values: Sequence[Any]) -> dict[str, pa.Array]:
        """The features of checked values."""
        if self.kind == "text":
            return {name: pa.array(values, chunks.TEXT)}
        levels = []
        for _ in range(self.depth - self._innermost):
            levels.append(offsets_of([len(value) for value in values]))
            values = list(itertools.chain.from_iterable(values))
        id_type = np.int32 if self.size <= 2**31 else np.int64
        parts = {name: (values, np.float32 if self.kind == "dense_vector" else id_type)}
        if self.kind == "sparse_vector":
            parts = {
                name: ([ids for ids, _ in values], id_type),
                name + VALUES: ([v for _, v in values], np.float32),
            }
        columns = {}
        for feature, (arrays, dtype) in parts.items():
            flat = pa.array(
                np.concatenate(
                    [np.zeros(0, dtype), *(array.ravel() for array in arrays)], dtype=dtype
                )
            )
            is_scalar = self.kind == "integer_value" and not self.depth
            own = [] if is_scalar else [offsets_of([len(array) for array in arrays])]
            inner = [self.size] if self.kind == "dense_vector" and self.depth else []
            columns[feature] = chunks.nest(flat, [*levels, *own], inner)
        return columns

    def _ids(self, value: Any, rank: int) -> np.ndarray:
        ids = _array(value, rank, "iub", "whole numbers" if rank else "a whole number")
        if ids.size and not 0 <= ids.min() <= ids.max() < self.size:
            raise BadValueError(
                f"has the value {ids.min() if ids.min() < 0 else ids.max()}, outside 0 to"
                f" {self.size - 1}"
            )
        return ids.astype(np.int64)

    def _places(self, value: Any) -> np.ndarray:
        places = self._ids(value, 1)
        if len(set(places.tolist())) < len(places):
            distinct, counts = np.unique(places, return_counts=True)
            raise BadValueError(f"has the sparse id {distinct[counts > 1][0]} repeated")
        return places


def _array(value: Any, rank: int, kinds: str, wanted: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadValueError("has rows of different dimensions") from None
    is_empty_list = rank and array.shape == (0,)
    if not is_empty_list and (array.ndim != rank or (array.size and array.dtype.kind not in kinds)):
        raise BadValueError(
            f"must be {'a list of ' * bool(rank)}{'lists of ' * (rank - 1)}{wanted}, but is"
            f" {value!r:.60}"
        )
    return array


def _floats(value: Any, rank: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = _array(value, rank, "fiub", "numbers").astype(np.float32)
    if not np.isfinite(floats).all():
        raise BadValueError("has a value that is NaN, infinite or too large for float32")
    return floats


def _text(value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise BadValueError(f"must be a string, but is {value!r:.60}")
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    if not lines.decodes(data):
        raise BadValueError("is not valid UTF-8")
    return data
