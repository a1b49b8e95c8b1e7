"""The error for anything a user can mend, and the hint that goes with a misspelt name."""

import difflib
import re
from collections.abc import Iterable

_QUERY = re.compile(r"""(https?://[^\s?'"]*)\?[^\s'"]*[^\s'",.:;)]""")
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:[^\s/@]*@")


class TaskcacheError(ValueError):
    """Says what is wrong, where, and what to do. The tool prints it without a traceback.

    Attributes:
        cause: what is wrong.
        remedy: what to do, if that takes a line of its own, as a command does.
        task, split: where it arose, unless the cause says so. A caller that knows may fill them in.
    """

    def __init__(
        self,
        cause: str,
        *,
        remedy: str | None = None,
        task: str | None = None,
        split: str | None = None,
    ) -> None:
        self.cause = without_secrets(cause)
        super().__init__(self.cause)
        self.remedy = remedy
        self.task = task
        self.split = split

    def __str__(self) -> str:
        split = f", split '{self.split}'" if self.split else ""
        place = f"Task '{self.task}'{split}: " if self.task else ""
        remedy = f"\n{self.remedy}" if self.remedy else ""
        return place + self.cause + remedy


class TransientError(TaskcacheError):
    """The same command may work next time, as after a failed read."""


class NeedsBuildError(TaskcacheError):
    """A run of the tool would mend it. The remedy gives the command."""


def without_secrets(text: str) -> str:
    """The text without the queries and passwords of its URLs, which may grant access."""
    return _LOGIN.sub("", _QUERY.sub(r"\1", text))


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The one of `names` that is most like `name`, ignoring case, if any is close."""
    by_lower = {candidate.lower(): candidate for candidate in names}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(name: str, names: Iterable[str]) -> str:
    """A sentence to append to an error about `name`; empty if nothing is close."""
    match = nearest(name, names)
    return f" Did you mean '{match}'?" if match else ""
