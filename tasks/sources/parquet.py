"""Parquet and Arrow files."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, suggestion
from tasks.sources import lines, record_batches
from tasks.sources.bad_rows import BadRows
from tasks.sources.base import FileSource, NumberedChunk, Piece
from tasks.sources.columns import Columns, ColumnsArgument, follow_column
from tasks.sources.files import File, Files
from tasks.sources.typed import Types


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Parquet")
class Parquet(FileSource):
    """Parquet, or the Arrow files of a saved `datasets.Dataset`. Values become their text.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        columns: `{feature: column or format string}`. A dotted name such as "answers.text.0"
            reaches inside.
        types: `{feature: type}` for those that are not text, as for `JsonLines`.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    columns: ColumnsArgument = None
    types: Types = dataclasses.field(default=None, kw_only=True)

    row_name = "row"

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self._columns = Columns(self.columns, self.types)

    @property
    def schema(self) -> pa.Schema:
        return self._columns.schema

    @property
    def feature_types(self) -> dict[str, str]:
        return self._columns.types

    def _cut(self, file: File, size: int) -> list[Piece]:
        return record_batches.cut(file, size)

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        path = piece.file.path
        for row, batch in record_batches.read(piece, functools.partial(self._wanted, path)):
            yield self._chunk(path, batch, row, bad_rows)

    def _wanted(self, path: str, present: list[str]) -> list[str]:
        wanted = [name if name in present else name.split(".")[0] for name in self._columns.names]
        for name in wanted:
            if name not in present:
                raise TaskcacheError(
                    f"{path} has no column '{name}', only {present}.{suggestion(name, present)}"
                )
        return list(dict.fromkeys(wanted))

    def _chunk(self, path: str, batch: Chunk, first_row: int, bad_rows: BadRows) -> NumberedChunk:
        lists = self._columns.lists
        cells = {name: _cells(path, batch, name, name in lists) for name in self._columns.names}
        causes: dict[int, str] = {}
        for name, column in cells.items():
            if column.type != chunks.TEXT:
                continue
            if (pc.max(pc.binary_length(column)).as_py() or 0) > lines.MAX_EXAMPLE_BYTES:
                raise lines.too_long(path)
            if column.null_count or not chunks.is_utf8(column):
                for index, text in enumerate(column.to_pylist()):
                    if text is None or not lines.decodes(text):
                        problem = "null" if text is None else "not valid UTF-8"
                        causes.setdefault(index, f"'{name}' is {problem}")
        for index, cause in sorted(causes.items()):
            bad_rows.add(functools.partial("row {}".format, first_row + index + 1), cause)
        good = np.delete(np.arange(batch.num_rows), list(causes))
        if causes:
            cells = {name: column.take(good) for name, column in cells.items()}
        return NumberedChunk(self._columns.chunk(cells), first_row + good + 1)


def _cells(path: str, batch: Chunk, name: str, is_list: bool) -> pa.Array:
    try:
        column = follow_column(batch, name)
    except KeyError as error:
        kind = batch.schema.field(name.split(".")[0]).type
        raise TaskcacheError(
            f"{path} has no column '{name}': {kind} has no part {error}."
        ) from None
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if is_list and hasattr(column, "value_lengths"):
        return column
    if pa.types.is_nested(column.type):
        raise TaskcacheError(
            f"{path}: '{name}' is {column.type}, not text. Name a part of it, as '{name}.0' or"
            f" '{name}.KEY', or give a list its type with types=."
        )
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return (column if is_bytes else column.cast(pa.large_string())).cast(chunks.TEXT)
