"""The error for anything a user can mend, and the hint that goes with a misspelt name."""

import difflib
from collections.abc import Iterable


class TaskcacheError(ValueError):
    """Says what is wrong, where, and what to do. The tool prints it without a traceback."""


class PassingError(TaskcacheError):
    """The same command may work next time, as after a failed read."""


class NeedsBuildError(TaskcacheError):
    """A run of the tool would mend it. The message's first line gives the cause."""


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The one of `names` that is most like `name`, ignoring case, if any is close."""
    by_lower = {candidate.lower(): candidate for candidate in names}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(name: str, names: Iterable[str]) -> str:
    """A sentence to append to an error about `name`; empty if nothing is close."""
    match = nearest(name, names)
    return f" Did you mean '{match}'?" if match else ""
