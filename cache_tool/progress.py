"""The progress bar."""

import sys

import tqdm


def bar(label: str, size: int) -> tqdm.tqdm:
    """A bar over `size` bytes, which shows only if the work lasts. A log file gets it less often."""
    interval = 0.2 if sys.stderr.isatty() else 2
    return tqdm.tqdm(
        desc=label, total=size, unit="B", unit_scale=True, delay=1, mininterval=interval, leave=False, smoothing=0.1
    )
