"""Plain text files, and the base of the other formats that hold an example on each line."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.sources import lines
from tasks.sources.bad_rows import BadRows
from tasks.sources.base import FileSource, NumberedChunk, Piece, cut_bytes
from tasks.sources.files import File, Files


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LineSource(FileSource):
    """A source that can be cut at any line end."""

    encoding: str = "utf-8"

    def _cut(self, file: File, size: int) -> list[Piece]:
        if self.encoding != "utf-8" or file.size <= size or not file.can_be_cut:
            return super()._cut(file, size)
        return cut_bytes(file, size)

    def lines_before(self, piece: Piece) -> int:
        return next(self._blocks(piece)).first_line() - 1 if piece.span else 0

    def _blocks(self, piece: Piece) -> Iterator[lines.Block]:
        if piece.span:
            return lines.within(piece.file, *piece.span)
        return lines.whole(piece.file, self.encoding)


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Text")
class Text(LineSource):
    """Text files, with each line, or each file, as one example. Blank ones are left out.

    Args:
        files: `{split: glob or list of globs}`; a bare glob means "train".
        feature: the name that the text gets.
        whole_files: whether a file is one example, without its last line ends.
        encoding: the files' encoding.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    files: Files
    feature: str = "targets"
    whole_files: bool = False

    def __post_init__(self) -> None:
        self._define_splits(self.files)
        self.encoding = lines.canonical(self.encoding)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({self.feature: chunks.TEXT})

    def _cut(self, file: File, size: int) -> list[Piece]:
        return [Piece(file, file.size)] if self.whole_files else super()._cut(file, size)

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        if self.whole_files:
            if (text := self._document(piece, bad_rows)).strip():
                chunk = pa.record_batch({self.feature: pa.array([text], chunks.TEXT)})
                yield NumberedChunk(chunk, np.array([1]))
            return
        for block in self._blocks(piece):
            texts, indexes = _filled_lines(self._decodable(block, bad_rows))
            yield numbered(pa.record_batch({self.feature: texts}), block, indexes)

    def _decodable(self, block: lines.Block, bad_rows: BadRows) -> bytes:
        if lines.decodes(block.data):
            return block.data
        texts = block.data.split(b"\n")
        for index, text in enumerate(texts):
            if not lines.decodes(text):
                bad_rows.add(block.place(index), lines.undecodable(self.encoding))
                texts[index] = b""
        return b"\n".join(texts)

    def _document(self, piece: Piece, bad_rows: BadRows) -> bytes:
        parts = []
        size = 0
        for block in lines.whole(piece.file, self.encoding, is_one_text=True):
            size += len(block.data)
            if size > lines.MAX_EXAMPLE_BYTES:
                raise lines.too_long(piece.file.path)
            if not lines.decodes(block.data):
                first_bad = [*map(lines.decodes, block.data.split(b"\n"))].index(False)
                bad_rows.add(block.place(first_bad), lines.undecodable(self.encoding))
                return b""
            parts.append(block.data)
        return b"".join(parts).rstrip(b"\n")


def numbered(
    chunk: Chunk, block: lines.Block, indexes: Sequence[int] | np.ndarray
) -> NumberedChunk:
    """The examples that a block's lines of these indexes gave."""
    numbers = np.asarray(indexes, np.int64) + block.lines_before + 1
    return NumberedChunk(chunk, numbers, block.line_count)


def _filled_lines(data: bytes) -> tuple[pa.Array, np.ndarray]:
    """The lines that are not blank and their indexes, without a Python object for each."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    # Each line end is a string too, and a blank one.
    parts = chunks.from_text_bytes(data, np.r_[0, (ends[:, None] + [0, 1]).ravel(), len(data)])
    is_blank = pc.ascii_is_space(parts.view(pa.large_string())).to_numpy(zero_copy_only=False)
    is_filled = ~is_blank & (np.diff(chunks.text_bytes(parts)[1]) > 0)
    # `filter` may add a null bitmap, and the size of a chunk decides where the tool cuts its runs.
    texts = chunks.from_text_bytes(*chunks.text_bytes(parts.filter(is_filled)))
    return texts, np.flatnonzero(is_filled) // 2
