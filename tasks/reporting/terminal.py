"""Lays out rows of text as a table for a terminal."""

from collections.abc import Mapping, Sequence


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


def funnel(label: str, dropped: Mapping[str, int], kept: int) -> str:
    """A line for each step, with what it dropped as a share of what it got."""
    left = kept + sum(dropped.values())
    rows = []
    for name, count in dropped.items():
        rows.append((name, number(left), number(count), percent(count / max(1, left))))
        left -= count
    return table((f"Steps of {label}", "examples", "dropped", "share"), rows)
