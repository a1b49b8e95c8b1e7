"""The `columns` argument: which column, or which format string over columns, makes each feature."""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.sources import typed

ColumnsArgument = Mapping[str, str] | Sequence[str] | None


class Columns:
    """By default the feature `targets` is the column `text`.

    A list of names gives each its own feature.
    """

    def __init__(self, columns: ColumnsArgument, types: typed.Types = None) -> None:
        if isinstance(columns, list | tuple):
            columns = {name: name for name in columns}
        columns = {"targets": "text"} if columns is None else columns
        if not isinstance(columns, Mapping) or not all(
            isinstance(v, str) and v for v in (*columns, *columns.values())
        ):
            raise TaskcacheError(
                f"columns must map features to column names, as {{'targets': 'text'}}: {columns!r}."
            )
        self._templates = {feature: _template(text) for feature, text in sorted(columns.items())}
        self.names = list(
            dict.fromkeys(name for parts in self._templates.values() for _, name in parts if name)
        )
        if not self.names:
            raise TaskcacheError(f"columns={columns!r} names no column.")
        self.types = typed.checked(types, list(self._templates))
        kinds = {feature: typed.TYPES[kind] for feature, kind in self.types.items()}
        self.schema = pa.schema(dict.fromkeys(self._templates, chunks.TEXT) | kinds)
        # By column, the type of those that are read only as that.
        self.declared: dict[str, str] = {}
        for feature, kind in self.types.items():
            (literal, name), *more = self._templates[feature]
            if literal or more or not name:
                raise TaskcacheError(f"'{feature}' has a type, so it cannot be a format string.")
            users = [
                each for each, parts in self._templates.items() if any(n == name for _, n in parts)
            ]
            if all(self.types.get(user) == kind for user in users):
                self.declared[name] = kind
        self.lists = [name for name, kind in self.declared.items() if kind.startswith("list")]

    def chunk(self, cells: Mapping[str, pa.Array]) -> Chunk:
        """The features before their types, from the text or lists of each column in `names`."""
        count = len(cells[self.names[0]])

        def join(parts: list[Any]) -> pa.Array:
            texts = [
                pa.scalar(part, chunks.TEXT) if isinstance(part, str) else part
                for part in [*parts, ""]
            ]
            joined = pc.binary_join_element_wise(*texts)
            return pa.repeat(joined, count) if isinstance(joined, pa.Scalar) else joined

        texts = {
            n: c if pa.types.is_nested(c.type) else c.cast(chunks.TEXT) for n, c in cells.items()
        }
        return pa.record_batch(self.features(texts, join))

    def features(
        self, cells: Mapping[str, Any], join: Callable[[list[Any]], Any]
    ) -> dict[str, Any]:
        """The features, where `join` concatenates cells and literal strings."""
        features = {}
        for feature, template in self._templates.items():
            parts = []
            for literal, name in template:
                if literal:
                    parts.append(literal)
                if name:
                    parts.append(cells[name])
            features[feature] = (
                parts[0] if len(parts) == 1 and not isinstance(parts[0], str) else join(parts)
            )
        return features


def _template(text: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the column that follows it."""
    if "{" not in text:
        return [("", text)]
    try:
        parsed = list(string.Formatter().parse(text))
    except ValueError as error:
        raise TaskcacheError(
            f"The format string {text!r} is not valid: {error}. Write a brace itself twice."
        ) from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise TaskcacheError(
            f"In the format string {text!r}, each pair of braces must hold just a column's name."
        )
    return [(literal, name) for literal, name, _, _ in parsed]


def follow(value: Any, name: str) -> Any:
    """What a dotted name such as "answers.text.0" means in a value. KeyError if nothing."""
    if isinstance(value, Mapping) and name in value:
        return value[name]
    head, dot, rest = name.partition(".")
    if isinstance(value, Mapping):
        inner = value[head]
    elif head.isdecimal() and isinstance(value, list) and int(head) < len(value):
        inner = value[int(head)]
    else:
        raise KeyError(head)
    return follow(inner, rest) if dot else inner


def follow_column(table: pa.Table | Chunk, name: str) -> pa.Array:
    """`follow` for every row of a table. A list that is too short gives a null."""
    head, *rest = [name] if name in table.schema.names else name.split(".")
    column = table.column(head)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    for part in rest:
        if pa.types.is_struct(column.type) and column.type.get_field_index(part) >= 0:
            column = pc.struct_field(column, [part])
        elif part.isdecimal() and hasattr(column, "value_lengths"):
            long_enough = pc.greater(column.value_lengths(), int(part))
            column = pc.list_element(
                pc.if_else(long_enough, column, pa.scalar(None, column.type)), int(part)
            )
        else:
            raise KeyError(part)
    return column
