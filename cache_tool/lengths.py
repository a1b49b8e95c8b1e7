"""Reads `--sequence_length`."""

from collections.abc import Collection, Sequence

from tasks.core.chunks import LOSS_MASK
from tasks.errors import TaskcacheError, suggestion


def parse(entries: Sequence[str], features: Collection[str]) -> dict[str, int]:
    """`{feature: length}` from entries such as "targets=512". A bare number is for every one."""
    features = [name for name in features if name != LOSS_MASK]  # It follows `targets`.
    lengths: dict[str, int] = {}
    for entry in entries:
        name, _, length = entry.replace(":", "=").rpartition("=")
        if not length.strip().isdecimal():
            raise TaskcacheError(
                f"--sequence_length takes inputs=512,targets=128 or one number, but has '{entry}'."
            )
        if name and name not in features:
            raise TaskcacheError(
                f"--sequence_length names '{name}', which is no output"
                f" feature.{suggestion(name, features)}"
            )
        lengths |= dict.fromkeys([name] if name else features, int(length))
    return lengths
