"""Parquet files, cut at their row groups."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, suggestion
from tasks.sources import files as file_access
from tasks.sources import lines
from tasks.sources.base import BadRows, FileSource, NumberedChunk, Piece
from tasks.sources.columns import Columns, ColumnsArgument, follow_column
from tasks.sources.files import File, Files


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Parquet")
class Parquet(FileSource):
    """Parquet. A value that is not text, such as a number, becomes its text.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        columns: `{feature: column or format string}`. A dotted name such as "answers.text.0"
            reaches inside.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    columns: ColumnsArgument = None

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self._columns = Columns(self.columns)

    @property
    def schema(self) -> pa.Schema:
        return self._columns.schema

    def _cut(self, file: File, size: int) -> list[Piece]:
        if file.size <= size or not file.can_be_cut:
            return super()._cut(file, size)
        with _opened(file) as parquet:
            count = parquet.num_row_groups
        step = max(1, size * count // file.size)
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        return [
            Piece(file, file.size * (stop - start) // count, (start, stop)) for start, stop in spans
        ]

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        path = piece.file.path
        with _opened(piece.file) as parquet:
            present = parquet.schema_arrow.names
            wanted = list(
                dict.fromkeys(
                    name if name in present else name.split(".")[0] for name in self._columns.names
                )
            )
            for name in wanted:
                if name not in present:
                    raise TaskcacheError(
                        f"{path} has no column '{name}', only {present}.{suggestion(name, present)}"
                    )
            start, stop = piece.span or (0, parquet.num_row_groups)
            row = sum(parquet.metadata.row_group(number).num_rows for number in range(start))
            for number in range(start, stop):
                group = parquet.metadata.row_group(number)
                stored = (group.column(index) for index in range(group.num_columns))
                size = sum(
                    c.total_uncompressed_size
                    for c in stored
                    if c.path_in_schema.split(".")[0] in wanted
                )
                if size > 2 * lines.MAX_EXAMPLE_BYTES * max(1, group.num_rows):
                    raise lines.too_long(path)
                rows = min(max(1, lines.BLOCK_BYTES * group.num_rows // max(size, 1)), 4096)
                for batch in parquet.iter_batches(rows, [number], wanted, use_threads=False):
                    yield self._chunk(path, batch, row, bad_rows)
                    row += batch.num_rows

    def _chunk(self, path: str, batch: Chunk, first_row: int, bad_rows: BadRows) -> NumberedChunk:
        cells = {name: _texts(path, batch, name) for name in self._columns.names}
        causes: dict[int, str] = {}
        for name, column in cells.items():
            if (pc.max(pc.binary_length(column)).as_py() or 0) > lines.MAX_EXAMPLE_BYTES:
                raise lines.too_long(path)
            if column.null_count or not chunks.is_utf8(column):
                for index, text in enumerate(column.to_pylist()):
                    if text is None or not lines.decodes(text):
                        causes.setdefault(
                            index, f"'{name}' is {'null' if text is None else 'not valid UTF-8'}"
                        )
        for index, cause in sorted(causes.items()):
            bad_rows.add(functools.partial("row {}".format, first_row + index + 1), cause)
        good = np.delete(np.arange(batch.num_rows), list(causes))
        if causes:
            cells = {name: column.take(good) for name, column in cells.items()}
        return NumberedChunk(self._columns.chunk(cells), first_row + good + 1)


def _texts(path: str, batch: Chunk, name: str) -> pa.Array:
    try:
        column = follow_column(batch, name)
    except KeyError as error:
        kind = batch.schema.field(name.split(".")[0]).type
        raise TaskcacheError(
            f"{path} has no column '{name}': {kind} has no part {error}."
        ) from None
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_nested(column.type):
        raise TaskcacheError(
            f"{path}: '{name}' is {column.type}, not text. Name a part of it, as '{name}.0' or"
            f" '{name}.KEY'."
        )
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return (column if is_bytes else column.cast(pa.large_string())).cast(chunks.TEXT)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with contextlib.ExitStack() as stack:
        raw = stack.enter_context(file_access.opened(file, bool(file.compression)))
        stack.enter_context(file_access.explained(file.path))
        if file.compression:  # Parquet is read from its end, and a compressed stream cannot seek.
            compressed, raw = (
                pa.input_stream(raw, file.compression),
                stack.enter_context(tempfile.TemporaryFile()),
            )
            shutil.copyfileobj(compressed, raw)
        yield pq.ParquetFile(raw, buffer_size=lines.BLOCK_BYTES, pre_buffer=False)
