"""What the user's code read during a build, besides the source, and whether that still holds."""

import os
from collections.abc import Iterator
from typing import Any

from tasks.sources import files
from tasks.staleness import places
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.plain_values import short_hash

# The kinds: a file that was opened, a path that was only looked for, a folder that was listed,
# and an environment variable.
FILE, PRESENCE, FOLDER, VARIABLE = "file", "presence", "folder", "variable"

# By kind and portable name, what `value_of` gave.
Inputs = dict[str, dict[str, Any]]


def value_of(kind: str, name: str, hashes: FileHashes) -> Any:
    """JSON that stands for an input as it is now. None if there is no such thing."""
    if kind == VARIABLE:
        return short_hash(os.fsencode(f"{name}={os.environ[name]}")) if name in os.environ else None
    if kind == PRESENCE:
        return os.path.exists(name) or None
    if kind == FILE:
        return hashes.content(files.local(name)) if os.path.isfile(name) else None
    if not os.path.isdir(name):
        return None
    return short_hash(ascii(sorted(set(os.listdir(name)) - {"__pycache__"})))


def changes(
    recorded: Inputs, folder: str | None, hashes: FileHashes, thorough: bool
) -> Iterator[str]:
    """Unless `thorough`, only the files that exist on this host count."""
    for kind, values in recorded.items():
        for name, value in values.items():
            path = name if kind == VARIABLE else places.resolved(name, folder)
            if kind == FILE and value and os.path.isfile(path):
                if hashes.differs(files.local(path), [name, *value]):
                    yield f"the file {path} has changed"
            elif kind in (FILE, PRESENCE):
                exists = os.path.isfile(path) if kind == FILE else os.path.exists(path)
                if exists and not value:
                    yield f"{path}, which a step looks for, is new"
                elif value and not exists and thorough:
                    yield f"{path}, which a step reads, is gone"
            elif thorough and value_of(kind, path, hashes) != value:
                yield f"the {'environment ' * (kind == VARIABLE)}{kind} {path} has changed"
