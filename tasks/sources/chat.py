"""Files of conversations."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.sources import conversations, lines, record_batches
from tasks.sources.bad_rows import BadRowError, BadRows
from tasks.sources.base import NumberedChunk, Piece
from tasks.sources.files import File, Files, Path
from tasks.sources.json_lines import JsonSource, Row, as_object, line_rows

_TEXTS = pa.large_list(chunks.TEXT)
_SCHEMA = pa.schema(
    zip(conversations.Conversation._fields, [*[_TEXTS] * 3, chunks.TEXT], strict=True)
)
_DECODER = json.JSONDecoder()


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Chat")
class Chat(JsonSource):
    """Conversations in JSON Lines, JSON or Parquet. Its task has `targets` and `loss_mask`.

    A row has OpenAI's `messages`, ShareGPT's `conversations`, Alpaca's `instruction` and
    `output`, or a `prompt` and a `completion`.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        template: a Jinja chat template or its file, in place of the model's own.
        variables: more values for the template, such as `{"enable_thinking": False}`.
        column: the key of the list of messages, if it has none of the usual names.
        encoding: that of JSON files.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    template: Path | None = None
    variables: Mapping[str, Any] | None = dataclasses.field(default=None, kw_only=True)
    column: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self.encoding = lines.canonical(self.encoding)
        if not isinstance(self.variables, Mapping | None):
            raise TaskcacheError(f"variables must be a dict, but is {self.variables!r}.")

    @property
    def schema(self) -> pa.Schema:
        return _SCHEMA

    @property
    def settings(self) -> dict[str, Any]:
        """The step that renders the template records its content."""
        return {name: value for name, value in super().settings.items() if name != "template"}

    def lines_before(self, piece: Piece) -> int:
        return 0 if record_batches.holds_them(piece.file) else super().lines_before(piece)

    def _cut(self, file: File, size: int) -> list[Piece]:
        if file.size > size and record_batches.holds_them(file):
            return record_batches.cut(file, size)
        return super()._cut(file, size)

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        is_table = record_batches.holds_them(piece.file)
        parts = self._table_rows(piece) if is_table else self._json_rows(piece)
        for rows, line_count in parts:
            yield NumberedChunk(*self._examples(rows, bad_rows), line_count)

    def _json_rows(self, piece: Piece) -> Iterator[tuple[list[Row], int]]:
        if self._is_array(piece):
            yield from ((rows, 0) for rows in self._array_rows(piece, _DECODER))
            return
        for block in self._blocks(piece):
            yield line_rows(block), block.line_count

    def _table_rows(self, piece: Piece) -> Iterator[tuple[list[Row], int]]:
        known = {self.column, *conversations.LISTS, *conversations.OTHER_KEYS}

        def choose(present: list[str]) -> list[str]:
            return [name for name in present if name in known] or present

        for before, batch in record_batches.read(piece, choose):
            rows = enumerate(map(_without_nulls, batch.to_pylist()), before + 1)
            yield [(f"row {number}".__str__, number, row) for number, row in rows], 0

    def _examples(self, rows: list[Row], bad_rows: BadRows) -> tuple[pa.RecordBatch, np.ndarray]:
        """The good rows' features, and their numbers."""
        good, numbers = [], []
        for place, number, row in rows:
            try:
                found = conversations.of_row(as_object(row, _DECODER, self.encoding), self.column)
                "".join([*found.contents, *found.extras, found.variables]).encode()
                good.append(found)
                numbers.append(number)
            except BadRowError as error:
                bad_rows.add(place, str(error))
            except UnicodeEncodeError:
                bad_rows.add(place, "it holds half of a surrogate pair, or bytes that are no text")
        columns = [[each[index] for each in good] for index in range(len(_SCHEMA))]
        return pa.record_batch(columns, _SCHEMA), np.array(numbers, np.int64)


def _without_nulls(value: Any) -> Any:
    """A table gives every object all the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
