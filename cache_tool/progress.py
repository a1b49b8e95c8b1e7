"""What the tool shows as it works: a bar, and lines."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import tqdm


@contextlib.contextmanager
def bar(label: str, total_bytes: int, done_bytes: int = 0) -> Iterator[Callable[[int], None]]:
    """A function by which any thread adds bytes to a bar, which shows only if the work lasts."""
    lock = threading.Lock()

    def advance(size: int) -> None:
        with lock:
            shown.update(size)

    with tqdm.tqdm(
        desc=label,
        total=total_bytes,
        initial=done_bytes,
        unit="B",
        unit_scale=True,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 2,  # A log file gets it less often.
        leave=False,
        smoothing=0.1,
    ) as shown:
        yield advance


def say(message: str) -> None:
    """Prints a line that is no part of the command's result."""
    print(message, file=sys.stderr)
