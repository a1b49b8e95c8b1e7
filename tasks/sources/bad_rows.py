"""Rows that cannot be read: stopping at them, or counting them."""

import collections
import dataclasses
from collections.abc import Callable

from tasks.errors import TaskcacheError

# So few may be most of a small file by chance.
_FEW_BAD_ROWS = 4


class BadRowError(Exception):
    """Says what is wrong with a row, to the code that knows where it is."""


@dataclasses.dataclass
class RowCounts:
    """By file, the rows that were good, and the bad ones that were left out."""

    good: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    causes: dict[str, str] = dataclasses.field(default_factory=dict)  # Of a file's first bad row.

    def add(self, other: "RowCounts") -> None:
        """Takes in those of more pieces."""
        self.good.update(other.good)
        self.skipped.update(other.skipped)
        for path, cause in other.causes.items():
            self.causes.setdefault(path, cause)

    def check_mostly_good(self) -> None:
        """For files that have been read whole."""
        for path, bad in self.skipped.items():
            if bad > max(self.good[path], _FEW_BAD_ROWS):
                raise TaskcacheError(
                    f"{path}: {bad:,} of its {bad + self.good[path]:,} rows are bad, which is too"
                    f" many to skip. In the first, {self.causes[path]}.",
                    remedy="Check that the source's kind, columns and encoding fit the file.",
                )


class BadRows:
    """Stops at a bad row, or counts it."""

    def __init__(self, path: str, skip: bool) -> None:
        self.path, self.skip, self.count, self.first_cause = path, skip, 0, ""

    def add(self, place: Callable[[], str], cause: str) -> None:
        """Reports one row. `place` gives "line 7" or the like, and may be slow."""
        if not self.skip:
            raise TaskcacheError(
                f"{self.path}, {place()}: {cause}. To leave such rows out, give on_bad_row='skip'."
            )
        self.count, self.first_cause = self.count + 1, self.first_cause or cause
