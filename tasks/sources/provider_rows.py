"""Makes chunks of what a provider yields."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.sources.fields import VALUES, BadValueError, InputType


def named_types(input_types: Any) -> dict[str, InputType]:
    """A provider's `input_types` as a dict, once they are known to be valid."""
    if isinstance(input_types, list | tuple):
        input_types = {f"field_{index}": kind for index, kind in enumerate(input_types)}
    if (
        not isinstance(input_types, Mapping)
        or not input_types
        or not all(isinstance(k, InputType) for k in input_types.values())
    ):
        raise TaskcacheError(
            "input_types must map fields to types such as input_types.text(), but is"
            f" {input_types!r}."
        )
    for name, kind in input_types.items():
        if kind.kind == "sparse_vector" and name + VALUES in input_types:
            raise TaskcacheError(
                f"The field '{name + VALUES}' has the name that the values of '{name}' get."
                " Rename it."
            )
    return dict(input_types)


def checked_row(fields: Mapping[str, InputType], sample: Any) -> list[Any]:
    """The checked value of each field, from a dict, a tuple or a single value."""
    if isinstance(sample, Mapping) and (
        len(fields) > 1 or any(isinstance(key, str) for key in sample)
    ):
        if sample.keys() != fields.keys():
            name = next(iter((fields.keys() - sample.keys()) or (sample.keys() - fields.keys())))
            raise BadValueError(
                f"the field '{name}' is {'missing' if name in fields else 'not declared'}"
            )
        sample = [sample[name] for name in fields]
    elif len(fields) == 1:
        (kind,) = fields.values()
        # A tuple of one is the row, unless it fits the type as it is, as (7,) does a sequence.
        is_row = isinstance(sample, tuple) and len(sample) == 1 and not _fits(kind, sample)
        sample = sample if is_row else [sample]
    elif not isinstance(sample, list | tuple) or len(sample) != len(fields):
        raise BadValueError(
            f"a row must have the {len(fields)} fields {list(fields)}, but is {sample!r:.60}"
        )
    row = []
    for (name, kind), value in zip(fields.items(), sample, strict=True):
        try:
            row.append(kind.checked(value))
        except BadValueError as error:
            raise BadValueError(f"the field '{name}' {error}") from None
    return row


def _fits(kind: InputType, value: Any) -> bool:
    try:
        kind.checked(value)
    except BadValueError:
        return False
    return True


def size_in_bytes(value: Any) -> int:
    """About how much memory a checked value takes."""
    if isinstance(value, list | tuple):
        return sum(map(size_in_bytes, value))
    return len(value) if isinstance(value, bytes) else 4 * value.size


def chunk_of(fields: Mapping[str, InputType], rows: list[list[Any]]) -> Chunk:
    """Checked rows as a chunk."""
    columns: dict[str, pa.Array] = {}
    for index, (name, kind) in enumerate(fields.items()):
        columns |= kind.columns(name, [row[index] for row in rows])
    return pa.record_batch(dict(sorted(columns.items())))
