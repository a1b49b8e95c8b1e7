"""CSV and TSV files."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tasks.core import chunks
from tasks.core.ranges import offsets_of
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, suggestion
from tasks.sources import lines, table_layout
from tasks.sources.bad_rows import BadRows
from tasks.sources.base import FileSource, NumberedChunk, Piece
from tasks.sources.columns import Columns, ColumnsArgument
from tasks.sources.files import Files
from tasks.sources.table_layout import Layout
from tasks.sources.typed import Types

csv.field_size_limit(max(csv.field_size_limit(), 2 * lines.MAX_EXAMPLE_BYTES))
# Stands for a CR that is text, at which `csv` would end the row. Decoding never gives it.
_CR = "\ud800"


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Table")
class Table(FileSource):
    """Delimited text with a header. Cells stay text, and rows with no text at all are left out.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        columns: `{feature: column or format string}`. Case and spaces in the header do not matter.
        types: `{feature: type}` for those that are not text, as for `JsonLines`.
        names: the names of all columns, for files without a header.
        delimiter: by default whichever of comma, tab and semicolon gives the columns.
        quoted: whether quotes enclose cells as in CSV. By default they do, except in a TSV that
            shows otherwise.
        encoding: the files' encoding.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    columns: ColumnsArgument = None
    _: dataclasses.KW_ONLY
    types: Types = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self._columns = Columns(self.columns, self.types)
        self.encoding = lines.canonical(self.encoding)
        self.column_names = self._columns.names
        delimiter, names = self.delimiter, self.names
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
            raise TaskcacheError(f"delimiter must be one ASCII character, but is {delimiter!r}.")
        for name in self.column_names:
            if names is not None and name not in names:
                hint = suggestion(name, names)
                raise TaskcacheError(f"The column '{name}' is not in names={names}.{hint}")

    @property
    def schema(self) -> pa.Schema:
        return self._columns.schema

    @property
    def feature_types(self) -> dict[str, str]:
        return self._columns.types

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        # A quoted cell may hold line ends, so a table is read from its start.
        path = piece.file.path
        all_blocks = lines.whole(piece.file, self.encoding, has_quotes=True)
        first = next((block for block in all_blocks if block.data.strip()), None)
        if first is None:
            return
        start, blocks = first.data, (block.data for block in all_blocks)
        head = start.decode(errors="replace").replace("\r", " ")
        layout = table_layout.find(path, head, self._columns.names, self.names, self.delimiter)
        rows = _Rows(self, path, layout, bad_rows, first.first_line() + layout.header_lines)
        held, attempted = (
            [b"".join(start.split(b"\n", layout.header_lines)[layout.header_lines :])],
            0,
        )
        for data in blocks:
            # An open quote waits for twice as much text each time, so that the work stays linear.
            if (size := sum(map(len, held))) >= 2 * attempted or size > lines.MAX_EXAMPLE_BYTES:
                cells, numbers, rest = rows.parse(b"".join(held), last=False)
                yield NumberedChunk(self._columns.chunk(cells), numbers)
                held, attempted = [rest], len(rest)
            held.append(data)
        cells, numbers, _ = rows.parse(b"".join(held), last=True)
        yield NumberedChunk(self._columns.chunk(cells), numbers)


class _Rows:
    """Parses one file's rows, a block at a time."""

    def __init__(
        self, table: Table, path: str, layout: Layout, bad_rows: BadRows, first_line: int
    ) -> None:
        self._table, self._path, self._layout, self._bad_rows = table, path, layout, bad_rows
        self._line = first_line
        is_tsv = layout.delimiter == "\t" or (
            layout.delimiter == table_layout.NO_DELIMITER and ".tsv" in path.lower()
        )
        self._guards_rows = is_tsv and table.quoted is None
        self._quoted = table.quoted  # None until a cell tells.
        if self._quoted is None and (not is_tsv or layout.quoted_header):
            self._quoted = True
        delimiter = f"\\x{ord(layout.delimiter):02x}"
        # Arrow would accept `"a"b` and a quote left open, so it gets only blocks without them.
        inside = '(?:[^"\\n]|"")*|(?:[^"\\t]|"")*' if self._guards_rows else '(?:[^"]|"")*'
        cell = f'(?:"(?:{inside})"|[^"\\n{delimiter}][^\\n{delimiter}]*|)'
        self._well_quoted = f"^{cell}(?:[\\n{delimiter}]{cell})*$"

    def parse(self, data: bytes, last: bool) -> tuple[dict[str, pa.Array], np.ndarray, bytes]:
        """The wanted columns of the whole rows in `data`, their first lines, and what remains."""
        if self._quoted is None and b'"' in data:
            self._quoted = table_layout.uses_quoting(
                data.decode(errors="replace"), self._layout.width
            )
        end = len(data)
        if self._quoted and not last and data.count(b'"') % 2:
            opening = _last_quoted_start(data, self._layout.delimiter.encode())
            end = data.rfind(b"\n", 0, opening) + 1
        if parsed := self._at_once(data[:end]):
            columns, indexes = parsed
        else:
            columns, indexes, end = self._row_by_row(data, last)
        numbers = self._line + indexes
        self._line += data.count(b"\n", 0, end)
        if len(data) - end > lines.MAX_EXAMPLE_BYTES:
            raise TaskcacheError(
                f"{lines.too_long(self._path, self._line)} A quote may have been left open."
            )
        return dict(zip(self._table.column_names, columns, strict=True)), numbers, data[end:]

    def _at_once(self, data: bytes) -> tuple[list[pa.Array], np.ndarray] | None:
        """Arrow's parse and the index of each row's first line, if the block is flawless."""
        layout = self._layout
        if (
            layout.spaced
            or layout.width != layout.full_width
            or not lines.decodes(data)
            or b"\r" in data
            or data.startswith(b"\xef\xbb\xbf")
        ):
            return None
        if self._quoted and b'"' in data:
            whole = chunks.from_text_bytes(data, offsets_of([len(data)]))
            if not pc.match_substring_regex(whole, self._well_quoted)[0].as_py():
                return None
        names = [str(index) for index in range(layout.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char='"' if self._quoted else False,
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        # Rows that may be blank, or the header again, are for the slow path to judge.
        is_odd = None
        for column, name in zip(columns, layout.header or [""] * len(columns), strict=True):
            is_short = pc.less_equal(pc.binary_length(column), len(name.encode()) + 8)
            is_odd = is_short if is_odd is None else pc.and_(is_odd, is_short)
        odd = pa.record_batch(columns, names).filter(is_odd)
        odd_rows = zip(*(column.to_pylist() for column in odd.columns), strict=True)
        if any(map(self._is_filler, odd_rows)):
            return None
        return [columns[place] for place in layout.places], _first_lines(data, columns)

    def _is_filler(self, cells: Sequence[str]) -> bool:
        """A row without text, or the header again, as where files were joined."""
        header = self._layout.header
        if (
            len(header) > 1
            and len(cells) == len(header)
            and cells[0].strip().casefold()[:1] == header[0][:1]
        ):
            return [*map(table_layout.normalized_name, cells)] == header or not "".join(
                cells
            ).strip()
        return not "".join(cells).strip()

    def _row_by_row(self, data: bytes, last: bool) -> tuple[list[pa.Array], np.ndarray, int]:
        layout = self._layout
        texts = list(io.StringIO(data.decode(errors="surrogateescape"), newline="\n"))
        rows: dict[int, list[bytes]] = {}  # By the index of the first line.
        done = 0
        while done < len(texts):
            reader = csv.reader(
                (texts[index].replace("\r", _CR) for index in range(done, len(texts))),
                delimiter=layout.delimiter,
                quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
                skipinitialspace=layout.spaced,
                strict=True,
            )
            first = done
            try:
                for read in reader:
                    cells = [cell.replace(_CR, "\r") for cell in read]
                    if self._guards_rows and any(
                        "\n" in cell and cell.count("\t") >= layout.width - 1 for cell in cells
                    ):
                        raise csv.Error
                    if not self._is_filler(cells) and self._is_good(cells, self._line + done):
                        rows[done] = [cells[place].encode() for place in layout.places]
                    done = first + reader.line_num
            except csv.Error as error:
                if not last and "end of data" in str(error):
                    break
                # Only the line that opens the quote is bad: the rows after it are read again.
                cause = (
                    "a quote opens a cell and does not close it; if quotes are part of the text,"
                    " give quoted=False"
                )
                self._bad_rows.add(f"line {self._line + done}".__str__, cause)
                done += 1
        columns = [
            pa.array([row[index] for row in rows.values()], chunks.TEXT)
            for index in range(len(layout.places))
        ]
        rest = "".join(texts[done:]).encode(errors="surrogateescape")
        return columns, np.array(list(rows), np.int64), len(data) - len(rest)

    def _is_good(self, cells: list[str], line: int) -> bool:
        layout = self._layout
        if re.search("[\udc80-\udcff]", "".join(cells)):
            cause = lines.undecodable(self._table.encoding)
        elif len(cells) < layout.width or "".join(cells[layout.full_width :]).strip():
            cause = (
                f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, and the table"
                f" has {layout.width} columns"
            )
            if self._quoted is False and '"' in "".join(cells):
                cause += "; if quotes enclose cells, give quoted=True"
        else:
            return True
        self._bad_rows.add(f"line {line}".__str__, cause)
        return False


def _first_lines(data: bytes, columns: list[pa.Array]) -> np.ndarray:
    """The index of the line on which each row starts, given all the cells that `data` holds."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    filled = np.flatnonzero(np.diff(ends, prepend=-1, append=len(data)) > 1)
    if len(filled) == len(columns[0]):
        return filled
    # Empty lines belong to no row or lie within a cell, so count the others alone.
    inner = sum(pc.count_substring_regex(column, "\n+").to_numpy() for column in columns)
    return filled[offsets_of(np.add(inner, 1))[:-1]]


def _last_quoted_start(data: bytes, delimiter: bytes) -> int:
    """A guess at where the quoted cell that is still open began.

    A wrong one only costs the slow path.
    """
    return max(data.rfind(delimiter + b'"'), data.rfind(b'\n"') + 1, 0)
