"""What sources and caches at a URL share: their filesystem, and patience with its failures."""

import time
from collections.abc import Callable
from typing import TypeVar

import fsspec

from tasks.errors import TaskcacheError

_Result = TypeVar("_Result")

# Seconds before each new attempt.
PAUSES = (0.25, 1.0, 4.0, 10.0)
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "http": "http", "https": "http"}
_PASSING_STATUSES = (408, 429)


def is_url(path: str) -> bool:
    """Whether a path is not a plain local one."""
    return "://" in path


def filesystem_of(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The filesystem that holds a URL, and the path within it."""
    scheme = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        remedy = f"Install taskcache[{_EXTRAS[scheme]}]." if scheme in _EXTRAS else None
        raise TaskcacheError(f"Cannot reach {scheme}:// paths: {error}", remedy=remedy) from None
    # A remembered listing would hide what another process has written.
    return fsspec.core.url_to_fs(url, use_listings_cache=False)


def retried(request: Callable[[], _Result]) -> _Result:
    """Calls `request` again after a failure that may pass, such as a 503 or a lost connection."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as error:  # Back ends share no class of errors.
            if not _may_pass(error):
                raise
        time.sleep(pause)
    return request()


def is_not_found(error: BaseException) -> bool:
    """Whether the server said that there is no such file."""
    # fsspec's HTTP reports any failure so, with the real one as its cause.
    cause = error.__cause__
    is_other = getattr(cause, "status", 404) != 404 or isinstance(cause, OSError)
    return isinstance(error, FileNotFoundError) and not is_other


def _may_pass(error: Exception) -> bool:
    status = getattr(error.__cause__ or error, "status", None)
    if isinstance(status, int):
        return status >= 500 or status in _PASSING_STATUSES
    is_lasting = isinstance(error, PermissionError | ValueError | ImportError | KeyError)
    return not (is_lasting or is_not_found(error))
