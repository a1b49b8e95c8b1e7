"""Says where in a build an error arose."""

import contextlib
from collections.abc import Iterator

from tasks.errors import TaskcacheError, without_secrets


class UserCodeError(Exception):
    """A step or generator of the user's failed. Its own error, with the traceback, is the cause."""


@contextlib.contextmanager
def locating_errors(task: str, split: str, file: str | None = None) -> Iterator[None]:
    """Makes any error name the task and split, and an error of the user's code the file too."""
    try:
        yield
    except TaskcacheError as error:
        if error.task is None:
            error.task, error.split = task, split
        raise
    except Exception as error:
        place = f"task '{task}', split '{split}'" + (f", file {file}" if file else "")
        raise UserCodeError(f"This happened in {without_secrets(place)}.") from error
