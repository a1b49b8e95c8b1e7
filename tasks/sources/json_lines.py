"""Files with one JSON object on each line."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tasks.core import chunks
from tasks.core.stable_names import stable_name
from tasks.errors import nearest
from tasks.sources import lines
from tasks.sources.base import BadRows, NumberedChunk, Piece
from tasks.sources.columns import Columns, ColumnsArgument, follow, follow_column
from tasks.sources.files import Files
from tasks.sources.text import LineSource, numbered

# Numbers stay as they are written.
_AS_WRITTEN = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_ARROW_TYPES = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("JsonLines")
class JsonLines(LineSource):
    """JSON Lines. A number or a boolean becomes its text.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        columns: `{feature: key or format string}`. A dotted name such as "answers.text.0" reaches
            inside.
        encoding: the files' encoding.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    columns: ColumnsArgument = None

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self._columns = Columns(self.columns)
        self.encoding = lines.canonical(self.encoding)

    @property
    def schema(self) -> pa.Schema:
        return self._columns.schema

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        for block in self._blocks(piece):
            texts = enumerate(block.data.split(b"\n"))
            rows = {index: row for index, row in texts if row and not row.isspace()}
            cells = self._at_once(block.data, list(rows.values()))
            indexes = list(rows)
            if cells is None:
                cells, indexes = self._line_by_line(block, rows, bad_rows)
            yield numbered(self._columns.chunk(cells), block, indexes)

    def _at_once(self, data: bytes, rows: list[bytes]) -> dict[str, pa.Array] | None:
        """Arrow's parse, if every line is flawless and typed like the first."""
        try:
            kind = _type_of(json.loads(rows[0]), self._columns.names)
            options = pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(list(kind)), unexpected_field_behavior="ignore"
            )
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            # Arrow crashes on some lines that are not objects.
            if not all(row.startswith(b"{") for row in rows) or not lines.decodes(data):
                return None
            table = pyarrow.json.read_json(pa.BufferReader(data), reading, options)
            cells = {name: follow_column(table, name) for name in self._columns.names}
            for column in cells.values():
                column.validate(full=True)
                if column.null_count or len(column) != len(rows):
                    return None
                if (
                    pa.types.is_integer(column.type)
                    and b"-0" in data
                    and pc.any(pc.equal(column, 0)).as_py()
                ):
                    return None
        except (ValueError, LookupError, RecursionError, pa.ArrowException):
            return None
        return {name: column.cast(pa.large_string()) for name, column in cells.items()}

    def _line_by_line(
        self, block: lines.Block, rows: dict[int, bytes], bad_rows: BadRows
    ) -> tuple[dict[str, pa.Array], list[int]]:
        """The cells of the good rows, and the indexes of their lines."""
        good = {}
        for index, row in rows.items():
            try:
                good[index] = self._cells(row)
            except _BadLineError as error:
                bad_rows.add(block.place(index), str(error))
        cells = {
            name: pa.array([row[i] for row in good.values()], chunks.TEXT)
            for i, name in enumerate(self._columns.names)
        }
        return cells, list(good)

    def _cells(self, row: bytes) -> list[bytes]:
        try:
            record = _AS_WRITTEN.decode(row.decode())
        except UnicodeDecodeError:
            raise _BadLineError(lines.undecodable(self.encoding)) from None
        except json.JSONDecodeError as error:
            raise _BadLineError(
                f"the line is not one JSON value ({error.msg}: character {error.colno})"
            ) from None
        except RecursionError:
            raise _BadLineError("the JSON is nested too deeply") from None
        if not isinstance(record, dict):
            raise _BadLineError(
                "the line is not a JSON object; JSON Lines has one object on each line"
            )
        return [_text(record, name) for name in self._columns.names]


class _BadLineError(Exception):
    pass


def _text(record: dict[str, Any], name: str) -> bytes:
    try:
        value = follow(record, name)
    except KeyError:
        match = nearest(name, record)
        hint = "; columns= says which keys to read" + (
            f", and you may mean '{match}'" if match else ""
        )
        raise _BadLineError(f"there is no key '{name}' among {list(record)[:20]}{hint}") from None
    if value is None:
        raise _BadLineError(f"'{name}' is null")
    if isinstance(value, dict | list):
        inside = next(iter(value), "key") if isinstance(value, dict) else 0
        raise _BadLineError(
            f"'{name}' is not text but a {type(value).__name__}; name a part of it, as"
            f" '{name}.{inside}'"
        )
    try:
        return json.dumps(value).encode() if isinstance(value, bool) else value.encode()
    except UnicodeEncodeError:
        raise _BadLineError(
            f"'{name}' holds half of a surrogate pair, which is not Unicode text"
        ) from None


def _type_of(value: Any, names: list[str]) -> pa.DataType:
    """The Arrow type of the named parts of a value.

    KeyError for what Arrow would not give as it is written.
    """
    if isinstance(value, list):
        return pa.list_(_type_of(value[0], [name.partition(".")[2] for name in names]))
    if not isinstance(value, dict):
        return _ARROW_TYPES[type(value) if names == [""] * len(names) else object]
    inside: dict[str, list[str]] = {}
    for name in names:
        key, _, rest = (name, "", "") if name in value else name.partition(".")
        inside.setdefault(key, []).append(rest)
    return pa.struct({key: _type_of(value[key], rests) for key, rests in inside.items()})
