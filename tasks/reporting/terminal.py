"""Lays out rows of text as a table for a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Columns are right-aligned, apart from those in `left`.

    A column with no content is left out.
    """
    shown = [column for column in range(len(header)) if any(row[column] for row in rows)]
    widths = {column: max(len(row[column]) for row in (header, *rows)) for column in shown}
    lines = (
        "  ".join(
            row[c].ljust(widths[c]) if c in left else row[c].rjust(widths[c]) for c in shown
        ).rstrip()
        for row in (header, *rows)
    )
    return "\n".join(lines)


def number(value: float | None) -> str:
    """A count with thousands separators; empty if it is unknown."""
    return "" if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    """A share as a percentage; empty if it is unknown."""
    return "" if share is None else f"{share:.2%}"
