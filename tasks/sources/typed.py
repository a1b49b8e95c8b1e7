"""The `types` argument: turns cells into numbers, booleans and lists, where they fit."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError, suggestion

Types = Mapping[str, str] | None

# A list of ints is as a rule token ids, which feature converters take as int32.
TYPES = {
    "int": pa.int64(),
    "float": pa.float32(),
    "bool": pa.bool_(),
    "list[int]": pa.large_list(pa.int32()),
    "list[float]": pa.large_list(pa.float32()),
    "list[str]": pa.large_list(chunks.TEXT),
}
# Numbers stay as they are written.
AS_WRITTEN = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)

_MEANINGS = {
    "int": "a whole number that fits 64 bits, in plain digits if it has over 15",
    "float": "a finite number that fits float32",
    "bool": "true or false",
    "list[int]": "a list of whole numbers that fit 32 bits",
    "list[float]": "a list of finite numbers that fit float32",
    "list[str]": "a list of strings",
}


def checked(types: Types, features: list[str]) -> dict[str, str]:
    """Raises unless each key is one of `features`, and each value one of `TYPES`."""
    if not isinstance(types, Mapping | None):
        raise TaskcacheError(f"types must be a dict, as {{'score': 'float'}}, but is {types!r}.")
    for name, kind in (types or {}).items():
        if name not in features:
            raise TaskcacheError(
                f"types names '{name}', but columns= makes only the features"
                f" {features}.{suggestion(str(name), features)}"
            )
        if not isinstance(kind, str) or kind not in TYPES:
            raise TaskcacheError(f"The type of '{name}' must be one of {list(TYPES)}: {kind!r}.")
    return dict(types or {})


def converted(chunk: Chunk, types: Mapping[str, str]) -> tuple[Chunk, dict[int, str]]:
    """The rows whose cells fit their types, and by row what is wrong with the others.

    A cell is text, or for a list also one of Arrow's.
    """
    columns, causes = {}, {}
    for name, kind in types.items():
        cells = chunk.column(name)
        convert = _lists if kind.startswith("list") else _scalars
        columns[name] = convert(cells, TYPES[kind])
        for row in pc.indices_nonzero(columns[name].is_null()).to_pylist():
            value = cells[row].as_py()
            shown = value.decode(errors="replace") if isinstance(value, bytes) else value
            causes[row] = f"'{name}' must be {_MEANINGS[kind]}, but is {shown!r:.60}"
    result = chunks.with_columns(chunk, columns)
    return result.take(
        np.delete(np.arange(len(result)), list(causes))
    ) if causes else result, causes


def texts_in(value: Any) -> list[bytes | None] | None:
    """A list that `AS_WRITTEN` gave, as a cell. None stands for what is no list, or no item."""
    if not isinstance(value, list):
        return None
    texts = (json.dumps(item) if isinstance(item, bool) else item for item in value)
    return [
        text.encode(errors="surrogatepass") if isinstance(text, str) else None for text in texts
    ]


def _lists(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Null where a cell does not fit."""
    if cells.type == chunks.TEXT:
        cells = pa.array(map(_parsed_list, cells.to_pylist()), pa.large_list(chunks.TEXT))
    offsets = np.append(0, np.cumsum(cells.value_lengths().fill_null(0)))
    values = _scalars(cells.flatten(), kind.value_type)
    has_bad_item = chunks.count_per_row(values.is_null().to_numpy(False), offsets) > 0
    mask = pc.or_(cells.is_null(), has_bad_item)
    return pa.LargeListArray.from_arrays(offsets, values, mask=mask)


def _parsed_list(text: bytes) -> list[bytes | None] | None:
    try:
        return texts_in(AS_WRITTEN.decode(text.decode()))
    except (ValueError, RecursionError):
        return None


def _scalars(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Null where a cell does not fit."""
    if pa.types.is_integer(cells.type) and pa.types.is_integer(kind):
        return _cast_each(cells, kind)
    texts = _cast_each(cells, pa.large_string())
    if kind == chunks.TEXT:
        return texts.cast(kind)
    texts = pc.utf8_trim_whitespace(texts)
    if pa.types.is_integer(kind):  # pandas writes 3.0 in a column that has a gap.
        texts = pc.replace_substring_regex(texts, r"^\+?(-?\d+)(\.0*)?$", r"\1")
    values = _cast_each(texts, kind)
    return pc.if_else(pc.is_finite(values), values, None) if kind == pa.float32() else values


def _cast_each(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow fails a whole column for one cell, so this halves it until that cell is alone."""
    try:
        return cells.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if len(cells) < 2:
            return pa.nulls(len(cells), kind)
    half = len(cells) // 2
    return pa.concat_arrays([_cast_each(cells[:half], kind), _cast_each(cells[half:], kind)])
