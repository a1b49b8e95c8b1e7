"""Works out how a table was saved: its header, its delimiter and its quoting."""

import csv
import dataclasses
import re
from collections.abc import Sequence

from tasks.errors import TaskcacheError, suggestion

_DELIMITERS = (",", "\t", ";")
_TITLE_LINES = 20
# For a table of one column, whose cells may hold any delimiter.
NO_DELIMITER = "\x1f"

_TSV_CELL = re.compile(r'(?:^|(?<=\t))"((?:[^"]|"")*+)"(?=\t|$)|"', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the first lines of a file say."""

    delimiter: str
    header: list[str]  # Its cells as `normalized_name` gives them. Empty if the file has no header.
    header_lines: int  # Lines before the first row.
    width: int  # The cells that a row must have, and may have.
    full_width: int
    places: list[int]  # Of the wanted columns.
    quoted_header: bool = False
    spaced: bool = False  # Whether a space follows each delimiter.


def normalized_name(name: str) -> str:
    """A header name without what people vary: case, and spaces or underscores."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def find(
    path: str, text: str, wanted: Sequence[str], names: Sequence[str] | None, delimiter: str | None
) -> Layout:
    """The layout of a file that starts with `text`."""
    head = text.split("\n", _TITLE_LINES + 1)[: _TITLE_LINES + 1]
    if names is not None:
        places = [names.index(name) for name in wanted]
        return Layout(
            delimiter or _unnamed_delimiter(path, head, len(names)),
            [],
            0,
            len(names),
            len(names),
            places,
        )
    widest: list[str] = []
    for number, line in enumerate(head):
        options = {each: _cells(line, each) for each in ([delimiter] if delimiter else _DELIMITERS)}
        fitting = {
            each: cells
            for each, cells in options.items()
            if set(map(normalized_name, wanted)) <= set(map(normalized_name, cells))
        }
        if not fitting:
            widest = widest if len(widest) > 1 else max(options.values(), key=len) or widest
            continue
        found, cells = max(fitting.items(), key=lambda option: len(option[1]))
        following = next((later for later in head[number + 1 :] if later.strip()), "")
        if (
            len(cells) == 1
            and len(wanted) == 1
            and any(
                normalized_name(wanted[0]) in map(normalized_name, more) and len(more) > 1
                for more in (_cells(following, each) for each in options)
            )
        ):
            continue  # A title that happens to be the column's name.
        width = max(index for index, cell in enumerate(cells) if cell.strip()) + 1
        if (
            width > 1
            and sum(sum(map(bool, _cells(above, found))) >= width for above in head[:number]) > 2
        ):
            break  # Rows come before it, so it is no header.
        places = [_place(path, number + 1, cells, name) for name in wanted]
        spaced = (
            found != "\t"
            and len(cells) > 1
            and line.count(found + " ") == len(cells) - 1
            and " " + found not in line
        )
        found = found if len(cells) > 1 else NO_DELIMITER
        return Layout(
            found,
            [*map(normalized_name, cells)],
            number + 1,
            width,
            len(cells),
            places,
            line.startswith('"'),
            spaced,
        )
    advice = " Choose with columns=. If it has no header, give names=."
    missing = next(
        (name for name in wanted if normalized_name(name) not in map(normalized_name, widest)),
        wanted[0],
    )
    raise TaskcacheError(
        f"{path}, line 1: there is no column '{missing}' in a header; the file begins with"
        f" {[c[:40] for c in widest[:20]]}."
        f"{suggestion(missing, widest) or advice}"
    )


def uses_quoting(text: str, width: int) -> bool | None:
    """Whether a TSV's quotes are CSV's, by the first cell that shows it. None if none does.

    Spreadsheets quote the cells that need it. Most programs write TSV with no quoting at all.
    """
    verdict = None
    for match in _TSV_CELL.finditer(text):
        inside = match.group(1)
        # A stray quote, a pair that would swallow rows, or quotes that no writer needed.
        if (
            inside is None
            or ("\n" in inside and inside.count("\t") >= width - 1)
            or not re.search(r'[",;\t\n]', inside)
        ):
            return False
        if re.search(r'["\t\n]', inside):
            return True
        verdict = True
    return verdict


def _cells(line: str, delimiter: str) -> list[str]:
    return next(
        csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []
    )


def _place(path: str, line: int, cells: list[str], name: str) -> int:
    places = [i for i, cell in enumerate(cells) if cell == name] or [
        i for i, c in enumerate(cells) if normalized_name(c) == normalized_name(name)
    ]
    if len(places) > 1:
        raise TaskcacheError(
            f"{path}, line {line}: the header has the column '{name}' {len(places)} times. Rename"
            " one."
        )
    return places[0]


def _unnamed_delimiter(path: str, head: list[str], width: int) -> str:
    if width == 1:
        return NO_DELIMITER
    rows = [line for line in head if line.strip()]
    fits = {
        each: sum(width in (len(_cells(row, each)), row.count(each) + 1) for row in rows)
        for each in _DELIMITERS
    }
    best = [each for each, count in fits.items() if count == max(fits.values())]
    if "\t" in best and fits["\t"]:
        return "\t"  # Text holds commas by chance, but not tabs.
    if len(best) > 1:
        raise TaskcacheError(
            f"{path}, line 1: cannot tell which delimiter gives its {width} columns. Give"
            " delimiter=."
        )
    return best[0]
