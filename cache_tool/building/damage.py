"""Tells a damaged build from one that merely cannot be read just now."""

from tasks.cache.build import Build
from tasks.cache.manifest import NewerFormatError
from tasks.errors import TaskcacheError, TransientError


def damage(build: Build, reads_files: bool = True) -> str | None:
    """What is wrong with a build's manifest, or with `reads_files` the other files, if anything."""
    try:
        build.check_files() if reads_files else build.splits
    except (NewerFormatError, TransientError):
        raise
    except TaskcacheError as error:
        return error.cause.removesuffix(".")
    return None
