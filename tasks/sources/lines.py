"""Reads a text file, or a byte range of one, as blocks of whole lines in UTF-8.

Lines end with LF or CRLF, and a lone CR is text. CR ends lines only where no LF parts two.
"""

import codecs
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from tasks.core import chunks
from tasks.errors import TaskcacheError
from tasks.sources import files
from tasks.sources.files import File

MAX_EXAMPLE_BYTES = 64 << 20
BLOCK_BYTES = 1 << 20

# Some Windows programs write a CR before each CRLF.
_CRS_BEFORE_LF = re.compile(rb"(?<!\r)\r++\n")
_QUOTED = re.compile(rb'"[^"]*+"?')
# Starts of files that would otherwise pass for UTF-8 with a few bad rows.
_NOT_UTF8 = {
    re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"): "is UTF-32: give encoding='utf-32'",
    re.compile(rb"\xff\xfe|\xfe\xff"): "is UTF-16: give encoding='utf-16'",
    re.compile(
        rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]"
    ): "looks like UTF-16: give encoding='utf-16-le' or 'utf-16-be'",
    re.compile(
        rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zX"
    ): "is compressed: end its name with .gz or .zst, or .xz",
    re.compile(rb"PK\x03\x04"): "is an archive or a workbook, not text",
}
# Undecodable bytes become bytes that are not UTF-8,
# so that one check finds the line for every encoding.
codecs.register_error("taskcache", lambda error: ("\udcff", error.end))


@dataclasses.dataclass(frozen=True)
class Block:
    """Whole lines. Every line end is \\n, and the file's last line may lack one."""

    data: bytes
    # Counted from 1. It may read the file, so it is for errors alone.
    first_line: Callable[[], int]
    lines_before: int = 0  # Within what `whole` or `within` was asked for.
    line_count: int = 0  # Given by `within` alone.

    @property
    def held_lone_cr(self) -> bool:
        """Whether a line has a CR as text."""
        return b"\r" in self.data

    def place(self, index: int) -> Callable[[], str]:
        """Names the block's line of that index, when called."""
        return lambda: f"line {self.first_line() + index}"


def canonical(encoding: str) -> str:
    """Python's own name for an encoding."""
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise TaskcacheError(
            f"Unknown encoding '{encoding}'. Give one of Python's, such as 'cp1252'."
        ) from None
    return "utf-8" if name == "utf-8-sig" else name


def too_long(path: str, line: int | None = None) -> TaskcacheError:
    """The error for an example over the limit."""
    where = f"{path}, line {line}" if line else path
    return TaskcacheError(
        f"{where}: an example is larger than the limit of {MAX_EXAMPLE_BYTES >> 20} MiB. Split it."
    )


def decodes(data: bytes) -> bool:
    """Whether the bytes are UTF-8."""
    return data.isascii() or chunks.is_utf8(chunks.from_text_bytes(data, np.array([0, len(data)])))


def undecodable(encoding: str) -> str:
    """The cause to give for a row that `decodes` refused."""
    return (
        f"the bytes are not valid {encoding}; if the file has another encoding, name it with"
        " encoding="
    )


def whole(
    file: File, encoding: str, has_quotes: bool = False, is_one_text: bool = False
) -> Iterator[Block]:
    """All of a file, in order.

    `has_quotes` says that an LF within quotes may be text, and `is_one_text` that the file
    is one example.
    """
    line = 1
    pending: list[bytes] = []
    uses_cr, parts = _with_line_end(file, encoding, has_quotes, is_one_text)
    for data in parts:
        # A last \r waits, because its \n may come with the next read.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1) if uses_cr else -1) + 1
        first_length = _line_length(data, uses_cr) if end else len(data) - 1
        if sum(map(len, pending)) + first_length > MAX_EXAMPLE_BYTES:
            raise too_long(file.path, line)
        if end:
            block = _normal(b"".join([*pending, data[:end]]), uses_cr)
            yield Block(block, functools.partial(int, line), line - 1)
            line += _count_line_ends(block)
            pending = []
        pending.append(data[end:])
    if rest := _normal(b"".join(pending), uses_cr):
        yield Block(rest.rstrip(b"\r"), lambda: line, line - 1)


def within(file: File, start: int, stop: int) -> Iterator[Block]:
    """The lines of an uncompressed UTF-8 file that begin in a range of its bytes."""
    uses_cr = _uses_cr(file)
    with files.opened(file) as raw, files.explained(file.path):
        # The byte before the range tells whether a line begins at its start.
        raw.seek(max(start - 1, 0))
        data = raw.read(stop - raw.tell())
        if raw.tell() != stop:
            raise TaskcacheError(f"'{file.path}' became shorter while it was being read.")
        if start:
            end = re.search(rb"\r\n?|\n" if uses_cr else rb"\n", data)
            if end is None or end.end() == len(data):
                return
            start, data = start - 1 + end.end(), data[end.end() :]
        first_line = functools.cache(functools.partial(_line_at, file, start, uses_cr))
        begun = len(data) - max(data.rfind(b"\n"), data.rfind(b"\r") if uses_cr else -1) - 1
        if begun:
            rest = _rest_of_line(raw, MAX_EXAMPLE_BYTES - begun, uses_cr)
            if rest is None:
                raise too_long(file.path, first_line() + _normal(data, uses_cr).count(b"\n"))
            data += rest
    data = data if start else data.removeprefix(codecs.BOM_UTF8)
    data = _normal(data, uses_cr)
    yield Block(data.rstrip(b"\r"), first_line, line_count=_count_line_ends(data) + bool(begun))


def _count_line_ends(data: bytes) -> int:
    """Quicker than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


@functools.lru_cache(maxsize=1024)
def _uses_cr(file: File) -> bool:
    """Asked once for all the pieces of a file."""
    return _with_line_end(file, "utf-8", has_quotes=False, is_one_text=False)[0]


def _with_line_end(
    file: File, encoding: str, has_quotes: bool, is_one_text: bool
) -> tuple[bool, Iterator[bytes]]:
    """Whether CR ends a file's lines, and its content. An LF past the size limit is not seen."""
    parts = as_utf8(file, encoding)
    seen: list[bytes] = []
    # Twice as much each time, so that the work stays linear.
    while more := list(itertools.islice(parts, max(1, len(seen)))):
        seen += more
        head = b"".join(seen)
        if b"\n" in (_QUOTED.sub(b"x", head) if has_quotes else head).strip():
            return False, itertools.chain(seen, parts)
        if len(head) >= MAX_EXAMPLE_BYTES:
            break
    head = b"".join(seen)
    has_inner_cr = b"\r" in (_QUOTED.sub(b"x", head) if has_quotes else head).strip()
    if has_inner_cr and b"\n" in head and not (has_quotes or is_one_text):
        raise TaskcacheError(
            f"{file.path} is either one line that holds a CR, or lines that end with CR and a stray"
            " LF. For lines, change each CR to LF. For one example, give whole_files=True."
        )
    return has_inner_cr or b"\n" not in head, itertools.chain(seen, parts)


def _rest_of_line(raw: IO[bytes], limit: int, uses_cr: bool) -> bytes | None:
    parts = []
    size = 1 << 14
    while data := raw.read(size):
        parts.append(data[: _line_length(data, uses_cr)])
        limit -= len(parts[-1])
        if limit < 0:
            return None
        if len(parts[-1]) < len(data):
            break
        size = min(size * 4, 4 * BLOCK_BYTES)
    return b"".join(parts)


def _line_length(data: bytes, uses_cr: bool) -> int:
    ends = data.find(b"\n"), data.find(b"\r") if uses_cr else -1
    return min((end for end in ends if end >= 0), default=len(data))


def _line_at(file: File, offset: int, uses_cr: bool) -> int:
    line, last = 1, b""
    for data in files.stream(file, BLOCK_BYTES):
        data = data[:offset]
        is_split_crlf = uses_cr and last == b"\r" and data[:1] == b"\n"
        line += _normal(data, uses_cr).count(b"\n") - is_split_crlf
        offset, last = offset - len(data), data[-1:]
        if offset <= 0:
            break
    return line


def _normal(data: bytes, uses_cr: bool) -> bytes:
    """The text with LF for each line end."""
    if b"\r" not in data:
        return data
    data = data.replace(b"\r\n", b"\n")
    if uses_cr:
        return data.replace(b"\r", b"\n")
    return _CRS_BEFORE_LF.sub(b"\n", data) if b"\r\n" in data else data


def _check_start(file: File, start: bytes) -> None:
    for signature, advice in _NOT_UTF8.items():
        if signature.match(start):
            raise TaskcacheError(f"{file.path}, line 1: the file is not UTF-8 text. It {advice}.")


def as_utf8(file: File, encoding: str) -> Iterator[bytes]:
    """A file's content in blocks, without a BOM."""
    parts = files.stream(file, BLOCK_BYTES)
    first = next(parts, b"")
    if encoding == "utf-8":
        _check_start(file, first)
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from parts
        return
    if first.startswith(codecs.BOM_UTF8):
        raise TaskcacheError(
            f"{file.path}, line 1: the file begins with UTF-8's mark, but encoding='{encoding}'."
        )
    texts = codecs.iterdecode(itertools.chain([first], parts), encoding, "taskcache")
    with files.explained(file.path):
        for index, text in enumerate(texts):
            yield (text if index else text.removeprefix("\ufeff")).encode(errors="surrogateescape")
