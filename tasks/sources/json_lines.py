"""Files of JSON objects."""

import dataclasses
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import nearest
from tasks.sources import json_arrays, lines, typed
from tasks.sources.bad_rows import BadRowError, BadRows
from tasks.sources.base import NumberedChunk, Piece
from tasks.sources.columns import Columns, ColumnsArgument, follow, follow_column
from tasks.sources.files import File, Files
from tasks.sources.text import LineSource, numbered
from tasks.sources.typed import AS_WRITTEN, Types

_FEWEST_FOR_ARROW = 8  # Lines. Its parser takes long to start, which counts with many small files.
_ARROW_TYPES = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}
_DECLARED_TYPES = {
    "float": pa.float64(),
    "list[int]": pa.list_(pa.int64()),
    "list[float]": pa.list_(pa.float64()),
    "list[str]": pa.list_(pa.large_string()),
}


# How to name a row's place, its number, and its line or its parsed value.
Row = tuple[Callable[[], str], int, Any]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class JsonSource(LineSource):
    """A source of JSON objects: one on each line, or all in one array."""

    def _cut(self, file: File, size: int) -> list[Piece]:
        pieces = super()._cut(file, size)
        is_array = len(pieces) > 1 and json_arrays.is_one(file, self.encoding)
        return [Piece(file, file.size)] if is_array else pieces

    def _is_array(self, piece: Piece) -> bool:
        return not piece.span and json_arrays.is_one(piece.file, self.encoding)

    def _array_rows(self, piece: Piece, decoder: json.JSONDecoder) -> Iterator[list[Row]]:
        for items in json_arrays.items(piece.file, self.encoding, decoder):
            yield [(f"line {line}".__str__, line, item) for line, item in items]


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("JsonLines")
class JsonLines(JsonSource):
    """JSON Lines, or a JSON file that is one array. A number or a boolean becomes its text.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        columns: `{feature: key or format string}`. A dotted name such as "answers.text.0" reaches
            inside.
        types: `{feature: type}` for those that are not text. A type is "int", "float", "bool",
            "list[int]", "list[float]" or "list[str]".
        encoding: the files' encoding.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    columns: ColumnsArgument = None
    types: Types = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self._columns = Columns(self.columns, self.types)
        self.encoding = lines.canonical(self.encoding)

    @property
    def schema(self) -> pa.Schema:
        return self._columns.schema

    @property
    def feature_types(self) -> dict[str, str]:
        return self._columns.types

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        if self._is_array(piece):
            for items in self._array_rows(piece, AS_WRITTEN):
                yield NumberedChunk(*self._one_by_one(items, bad_rows))
            return
        for block in self._blocks(piece):
            starts, indexes = _starts_of_lines(block.data)
            cells = self._at_once(block.data, starts) if len(starts) >= _FEWEST_FOR_ARROW else None
            if cells is not None:
                yield numbered(self._columns.chunk(cells), block, indexes)
                continue
            chunk, numbers = self._one_by_one(line_rows(block), bad_rows)
            yield NumberedChunk(chunk, numbers, block.line_count)

    def _at_once(self, data: bytes, starts: np.ndarray) -> dict[str, pa.Array] | None:
        """Arrow's parse, if every line is flawless and typed like the first."""
        try:
            names = [(name, self._columns.declared.get(name)) for name in self._columns.names]
            kind = _type_of(json.loads(next(filter(bytes.strip, io.BytesIO(data)), b"")), names)
            options = pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(list(kind)), unexpected_field_behavior="ignore"
            )
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            # Arrow crashes on some lines that are not objects.
            are_objects = (np.frombuffer(data, np.uint8)[starts] == ord("{")).all()
            if not are_objects or not lines.decodes(data):
                return None
            table = pyarrow.json.read_json(pa.BufferReader(data), reading, options)
            cells = {name: follow_column(table, name) for name in self._columns.names}
            for column in cells.values():
                column.validate(full=True)
                if column.null_count or len(column) != len(starts):
                    return None
                if (
                    pa.types.is_integer(column.type)
                    and b"-0" in data
                    and pc.any(pc.equal(column, 0)).as_py()
                ):
                    return None
        except (ValueError, LookupError, RecursionError, pa.ArrowException):
            return None
        lists = self._columns.lists
        return {
            n: each if n in lists else each.cast(pa.large_string()) for n, each in cells.items()
        }

    def _one_by_one(self, rows: list[Row], bad_rows: BadRows) -> tuple[Chunk, np.ndarray]:
        """The good rows' features, and their numbers."""
        names, lists, good, numbers = self._columns.names, self._columns.lists, [], []
        for place, number, row in rows:
            try:
                record = as_object(row, AS_WRITTEN, self.encoding)
                good.append([_cell(record, name, name in lists) for name in names])
                numbers.append(number)
            except BadRowError as error:
                bad_rows.add(place, str(error))
        kinds = (pa.large_list(chunks.TEXT) if name in lists else chunks.TEXT for name in names)
        columns = [pa.array([row[i] for row in good], kind) for i, kind in enumerate(kinds)]
        chunk = self._columns.chunk(dict(zip(names, columns, strict=True)))
        return chunk, np.array(numbers, np.int64)


def _starts_of_lines(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Those of the lines that are not empty, and their indexes."""
    ends = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), len(data))
    starts = np.append(0, ends[:-1] + 1)
    return starts[starts < ends], np.flatnonzero(starts < ends)


def line_rows(block: lines.Block) -> list[Row]:
    """The lines that are not blank."""
    first, rows = block.lines_before + 1, enumerate(block.data.split(b"\n"))
    return [(block.place(n), first + n, row) for n, row in rows if row and not row.isspace()]


def as_object(row: Any, decoder: json.JSONDecoder, encoding: str) -> dict[str, Any]:
    """A line of JSON, or an item that has been parsed already."""
    try:
        record = decoder.decode(row.decode()) if isinstance(row, bytes) else row
    except UnicodeDecodeError:
        raise BadRowError(lines.undecodable(encoding)) from None
    except json.JSONDecodeError as error:
        raise BadRowError(
            f"the line is not one JSON value ({error.msg}: character {error.colno})"
        ) from None
    except RecursionError:
        raise BadRowError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise BadRowError("the line is not a JSON object; JSON Lines has one object on each line")
    return record


def _cell(record: dict[str, Any], name: str, is_list: bool) -> Any:
    try:
        value = follow(record, name)
    except KeyError:
        match = nearest(name, record)
        hint = "; columns= says which keys to read" + (
            f", and you may mean '{match}'" if match else ""
        )
        raise BadRowError(f"there is no key '{name}' among {list(record)[:20]}{hint}") from None
    if value is None:
        raise BadRowError(f"'{name}' is null")
    if is_list:
        if (texts := typed.texts_in(value)) is None:
            raise BadRowError(f"'{name}' must be a list, but is {value!r:.60}")
        return texts
    if isinstance(value, dict | list):
        inside = next(iter(value), "key") if isinstance(value, dict) else 0
        raise BadRowError(
            f"'{name}' is not text but a {type(value).__name__}; name a part of it, as"
            f" '{name}.{inside}', or give a list its type with types="
        )
    try:
        return json.dumps(value).encode() if isinstance(value, bool) else value.encode()
    except UnicodeEncodeError:
        raise BadRowError(
            f"'{name}' holds half of a surrogate pair, or bytes that are not valid in its encoding"
        ) from None


def _type_of(value: Any, names: list[tuple[str, str | None]]) -> pa.DataType:
    """The Arrow type of the named parts of a value. Each name comes with its type, if it has one.

    KeyError for what Arrow would not give as it is written.
    """
    if names[0][1] in _DECLARED_TYPES and names == [("", names[0][1])]:
        return _DECLARED_TYPES[str(names[0][1])]
    if isinstance(value, list):
        return pa.list_(
            _type_of(value[0], [(name.partition(".")[2], kind) for name, kind in names])
        )
    if not isinstance(value, dict):
        return _ARROW_TYPES[object if any(name for name, _ in names) else type(value)]
    inside: dict[str, list[tuple[str, str | None]]] = {}
    for name, kind in names:
        key, _, rest = (name, "", "") if name in value else name.partition(".")
        inside.setdefault(key, []).append((rest, kind))
    return pa.struct({key: _type_of(value[key], rests) for key, rests in inside.items()})
