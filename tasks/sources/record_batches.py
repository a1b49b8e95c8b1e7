"""Reads Parquet files, and Arrow's own, such as those of a saved `datasets.Dataset`."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tasks.core.chunks import Chunk
from tasks.sources import files as file_access
from tasks.sources import lines
from tasks.sources.base import Piece
from tasks.sources.files import File

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_MOST_ROWS = 4096


def holds_them(file: File) -> bool:
    """Whether the file starts as one of these formats does."""
    return next(file_access.stream(file, 4), b"") in (_PARQUET, _ARROW_FILE, _ARROW_STREAM)


def cut(file: File, size: int) -> list[Piece]:
    """Pieces of about `size` bytes. Only Parquet can be cut, at its row groups."""
    if file.size <= size or not file.can_be_cut:
        return [Piece(file, file.size)]
    with _opened(file) as (raw, start):
        if start in (_ARROW_FILE, _ARROW_STREAM):
            return [Piece(file, file.size)]
        count = pq.ParquetFile(raw).num_row_groups
    step = max(1, size * count // file.size)
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    return [
        Piece(file, file.size * (stop - start) // count, (start, stop), len(spans))
        for start, stop in spans
    ]


def read(piece: Piece, choose: Callable[[list[str]], list[str]]) -> Iterator[tuple[int, Chunk]]:
    """Batches of the columns that `choose` takes of all, each with the number of rows before it."""
    with _opened(piece.file) as (raw, start):
        if start not in (_ARROW_FILE, _ARROW_STREAM):
            yield from _parquet_batches(piece, raw, choose)
            return
        raw.seek(8 if start == _ARROW_FILE else 0)  # Such a file holds a stream.
        stream, row = pa.ipc.open_stream(raw), 0
        wanted = choose(stream.schema.names)
        for batch in (each.select(wanted) for each in stream):
            rows = _rows_per_block(batch.num_rows, batch.nbytes)
            yield from ((row + at, batch.slice(at, rows)) for at in range(0, batch.num_rows, rows))
            row += batch.num_rows


def _parquet_batches(
    piece: Piece, raw: IO[bytes], choose: Callable[[list[str]], list[str]]
) -> Iterator[tuple[int, Chunk]]:
    parquet = pq.ParquetFile(raw, buffer_size=lines.BLOCK_BYTES, pre_buffer=False)
    wanted = choose(parquet.schema_arrow.names)
    start, stop = piece.span or (0, parquet.num_row_groups)
    row = sum(parquet.metadata.row_group(number).num_rows for number in range(start))
    for number in range(start, stop):
        group = parquet.metadata.row_group(number)
        stored = (group.column(index) for index in range(group.num_columns))
        own = (column for column in stored if column.path_in_schema.split(".")[0] in wanted)
        size = sum(column.total_uncompressed_size for column in own)
        if size > 2 * lines.MAX_EXAMPLE_BYTES * max(1, group.num_rows):
            raise lines.too_long(piece.file.path)
        rows = _rows_per_block(group.num_rows, size)
        for batch in parquet.iter_batches(rows, [number], wanted, use_threads=False):
            yield row, batch
            row += batch.num_rows


def _rows_per_block(rows: int, size: int) -> int:
    return min(max(1, lines.BLOCK_BYTES * rows // max(size, 1)), _MOST_ROWS)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[IO[bytes], bytes]]:
    """Also gives the first four bytes."""
    with contextlib.ExitStack() as stack:
        raw: IO[bytes]
        if file.compression:  # Parquet is read from its end, and a compressed stream cannot seek.
            raw = stack.enter_context(tempfile.TemporaryFile())
            raw.writelines(file_access.stream(file, lines.BLOCK_BYTES))
            raw.seek(0)
        else:
            raw = stack.enter_context(file_access.opened(file))
        stack.enter_context(file_access.explained(file.path))
        yield raw, raw.read(4)
