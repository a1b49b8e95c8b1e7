"""Reads a JSON file that is one array, an item at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tasks.errors import TaskcacheError
from tasks.sources import files, lines
from tasks.sources.files import File

_START = re.compile(rb"\s*\[\s*[{\]]")
_SPACE = re.compile(r"[ \t\r\n]*")


def is_one(file: File, encoding: str) -> bool:
    """Whether the file starts as an array of objects does. A .jsonl is not opened for that."""
    if ".jsonl" in files.name_of(file.path).lower():
        return False
    return bool(_START.match(next(lines.as_utf8(file, encoding), b"")))


def items(file: File, encoding: str, decoder: json.JSONDecoder) -> Iterator[list[tuple[int, Any]]]:
    """A list for each block of the file: its items, each with the line on which it starts.

    Bytes that are not UTF-8 come as lone surrogates.
    """
    parts = codecs.iterdecode(lines.as_utf8(file, encoding), "utf-8", "surrogateescape")
    text, line, expected = "", 1, "["
    while True:
        # An item that has not ended waits for twice as much text, so that the work stays linear.
        more = _at_least(parts, len(text))
        text, at, found = text + more, 0, []
        while (start := _after_space(text, at)) < len(text):
            line, at = line + text.count("\n", at, start), start
            if expected in ("item", "item]") and not (expected == "item]" and text[at] == "]"):
                try:
                    value, end = decoder.raw_decode(text, at)
                except (json.JSONDecodeError, RecursionError) as error:
                    if more and len(text) - at <= lines.MAX_EXAMPLE_BYTES:
                        break
                    raise _broken(file, line, getattr(error, "msg", "too deep")) from None
                if end == len(text) and more:  # A number may go on.
                    break
                found.append((line, value))
                line, at, expected = line + text.count("\n", at, end), end, ",]"
            elif text[at] in expected.removeprefix("item"):
                at, expected = at + 1, {"[": "item]", ",": "item", "]": ""}[text[at]]
            else:
                raise _broken(file, line, f"{text[at : at + 20]!r} is out of place")
        text = text[at:]
        yield found
        if not more:
            break
    if expected:
        raise _broken(file, line, "it ends before its array does")


def _at_least(parts: Iterator[str], length: int) -> str:
    taken = []
    while length >= 0 and (part := next(parts, None)) is not None:
        taken.append(part)
        length -= len(part)
    return "".join(taken)


def _after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _broken(file: File, line: int, cause: str) -> TaskcacheError:
    return TaskcacheError(
        f"{file.path}, line {line}: the file is not one JSON array of items of up to"
        f" {lines.MAX_EXAMPLE_BYTES >> 20} MiB ({cause})."
    )
