"""Steps that call an ordinary Python function on one example after another."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps
from tasks.preprocessors.steps import ORIGIN, Preprocessor, Trait, chunk_step, with_traits

Example = dict[str, Any]

# One thread at a time runs the user's functions, which then need no locks of their own.
_LOCK = threading.RLock()
_clock = [0.0, 0.0]  # The seconds of the calls that have ended, and when a running one began.


@chunk_step
@with_traits(Trait.RUNS_PYTHON)
@stable_name("python_map")
def _map(chunk: Chunk, function: Callable[[Example], Example]) -> Chunk:
    if not chunk.num_rows:
        raise steps.NeedsExamplesError
    results = _results(function, chunk)
    for row, result in enumerate(results):
        if not isinstance(result, Mapping) or not result or result.keys() != results[0].keys():
            wanted = f"the keys {list(results[0])} again" if row else "a dict of features"
            raise _wrong_result(function, chunk, row, f"{result!r:.80}, and must return {wanted}")
    columns = {name: _column(function, chunk, name, results) for name in sorted(results[0])}
    hidden = {name: each for name, each in chunks.columns_of(chunk).items() if name[:1] == "\0"}
    return pa.record_batch(columns | hidden)


@chunk_step
@with_traits(Trait.RUNS_PYTHON | Trait.FILTERS)
@stable_name("python_filter")
def _filter(chunk: Chunk, function: Callable[[Example], Any]) -> Chunk:
    is_kept = np.array(_results(function, chunk, bool), bool)
    return chunk if is_kept.all() else chunk.filter(is_kept)


@steps.makes(_map)
def python_map(function: Callable[[Example], Example]) -> Preprocessor:
    """A step that replaces each example with what `function` returns for it.

    An example is a dict of strings, numbers and lists. Every result must have the same keys.
    """
    return functools.partial(_map, function=_checked("python_map", function))


@steps.makes(_filter)
def python_filter(function: Callable[[Example], Any]) -> Preprocessor:
    """A step that keeps the examples for which `function` returns something true."""
    return functools.partial(_filter, function=_checked("python_filter", function))


def is_map(step: Preprocessor) -> bool:
    """Whether `python_map` made the step."""
    return steps.maker_of(step) is python_map


def seconds_spent() -> float:
    """In this process's Python steps so far."""
    ended, began = _clock
    return ended + (time.perf_counter() - began if began else 0)


@contextlib.contextmanager
def on_the_clock() -> Iterator[None]:
    """For work in Python, which one thread at a time does, and `seconds_spent` counts."""
    with _LOCK:
        _clock[1] = time.perf_counter()
        try:
            yield
        finally:
            _clock[:] = seconds_spent(), 0


def blaming(error: Exception, chunk: Chunk, row: int) -> Exception:
    """The error, marked so that `naming_the_example` can tell where a chunk's row is from."""
    if ORIGIN in chunk.schema.names:
        origins, bounds = steps.origins_of(chunk.slice(row, 1))
        vars(error)["example_origins"] = origins[: bounds[1]][:1].tolist()
    return error


@contextlib.contextmanager
def naming_the_example(place_of: Callable[[int], str | None]) -> Iterator[None]:
    """Adds the example's file and line to an error. `place_of` gives them for an `ORIGIN`."""
    try:
        yield
    except Exception as error:
        for place in filter(None, map(place_of, vars(error).pop("example_origins", ()))):
            if isinstance(error, TaskcacheError):
                error.cause = f"{place}: {error.cause}"
            else:
                error.add_note(f"The example is from {place}.")
        raise


def _checked(maker: str, function: Any) -> Any:
    if not callable(function):
        raise TaskcacheError(f"{maker} takes a function of one example, but got {function!r:.80}.")
    return function


def _results(function: Callable[..., Any], chunk: Chunk, finish: Any = lambda x: x) -> list[Any]:
    columns = chunks.columns_of(chunks.features_of(chunk))
    results: list[Any] = []
    with on_the_clock():
        try:
            for values in zip(*map(python_values, columns.values()), strict=True):
                results.append(finish(function(dict(zip(columns, values, strict=True)))))
        except Exception as error:
            example = {
                name: python_values(each[len(results) :][:1])[0] for name, each in columns.items()
            }
            error.add_note(f"The function was given {example!r:.200}")
            blaming(error, chunk, len(results))
            raise
    return results


def python_values(column: pa.Array) -> list[Any]:
    """Each example's value, with text as `str`."""
    leaf = chunks.shape_of(column.type)[1]
    if leaf == pa.float32():  # By way of its shortest decimal, so that 0.7 is 0.7 again.
        column = column.cast(_with_leaf(column.type, pa.string()))
        return column.cast(_with_leaf(column.type, pa.float64())).to_pylist()
    with contextlib.suppress(pa.ArrowInvalid):  # Such as images, which stay bytes.
        if leaf == chunks.TEXT:
            column = column.cast(_with_leaf(column.type, pa.large_string()))
    return column.to_pylist()


def _column(function: Any, given: Chunk, name: str, results: list[Example]) -> pa.Array:
    values = [result[name] for result in results]
    before = given.schema.field(name).type if name in given.schema.names else None
    if (column := _as_column(values, before)) is not None:
        return column
    row = next(
        (n for n, value in enumerate(values) if _as_column([values[0], value], before) is None), 0
    )
    raise _wrong_result(
        function,
        given,
        row,
        f"{values[row]!r:.60} as '{name}'. A feature must be a string, a number, a boolean or a"
        " list of one of those, and the same kind in every example",
    )


def _as_column(values: list[Any], before: pa.DataType | None) -> pa.Array | None:
    """None if they do not fit one. `before` is the type that the feature had."""
    try:
        column = pa.array(values)
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        column = column.cast(_type_for(column.type, before))
    except (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError):
        return None
    inner = column
    while not inner.null_count and pa.types.is_nested(inner.type):
        inner = inner.flatten()
    return None if inner.null_count else column


def _type_for(found: pa.DataType, before: pa.DataType | None) -> pa.DataType:
    """Those of `types=`, unless the feature had one that fits."""
    shape, leaf = chunks.shape_of(found)
    if before is not None:
        old_shape, old = chunks.shape_of(before)
        is_number = pa.types.is_integer(leaf) or pa.types.is_floating(leaf)
        fits = pa.types.is_floating(old) and is_number
        fits |= pa.types.is_integer(old) and pa.types.is_integer(leaf)
        if pa.types.is_null(leaf) or (fits and len(shape) == len(old_shape)):
            return before
    if pa.types.is_integer(leaf) or pa.types.is_null(leaf):
        return _with_leaf(found, pa.int32() if shape else pa.int64())
    kinds = {pa.string(): chunks.TEXT, pa.binary(): chunks.TEXT, pa.bool_(): pa.bool_()}
    if not pa.types.is_floating(leaf) and leaf not in kinds:
        raise TypeError(leaf)
    return _with_leaf(found, kinds.get(leaf, pa.float32()))


def _with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return pa.large_list(_with_leaf(kind.value_type, leaf)) if pa.types.is_nested(kind) else leaf


def _wrong_result(function: Any, chunk: Chunk, row: int, what: str) -> Exception:
    error = TaskcacheError(f"The function '{steps.name_of(function)}' returned {what}.")
    return blaming(error, chunk, row)
