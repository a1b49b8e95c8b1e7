"""The base of everything that gin can bind: it remembers how it was constructed.

In gin a Python argument beats a binding. To let a task's scope override a task that Python
defined, `tasks.load` constructs it again, from the remembered arguments and the bindings.
"""

import contextlib
import contextvars
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

from tasks.errors import TaskcacheError

_made_by_gin = contextvars.ContextVar("made_by_gin", default=False)


class Definition:
    """Keeps its constructor's arguments, and the module that was being imported at the time."""

    defined_in: str | None
    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._call = (args, kwargs)
        self.defined_in = _running_module()
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the caller gave, by name. Defaults are left out."""
        args, kwargs = self._call
        names = list(inspect.signature(type(self).__init__).parameters)[1:] if args else []
        return {**dict(zip(names, args, strict=False)), **kwargs}

    @property
    def settings(self) -> dict[str, Any]:
        """What a cache's fingerprint holds of this object."""
        return self.arguments

    def replace(self, **changes: Any) -> Self:
        """A new one of the same class, with some arguments changed."""
        signature = inspect.signature(type(self).__init__)
        try:
            signature.bind_partial(self, **changes)
        except TypeError:
            known = list(signature.parameters)[1:]
            raise TaskcacheError(f"Expected keys among {known}, but got {list(changes)}.") from None
        return type(self)(**{**self.arguments, **changes})


@contextlib.contextmanager
def made_by_gin() -> Iterator[None]:
    """What is constructed within this has no module of the user's behind it."""
    token = _made_by_gin.set(True)
    try:
        yield
    finally:
        _made_by_gin.reset(token)


def _running_module() -> str | None:
    """What to pass to `--module_import` to run the caller's top-level code again."""
    if _made_by_gin.get():
        return None  # The gin file is remembered apart.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None:
        return None
    name, path = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
    if name != "__main__":
        return name
    return path if path and path.endswith(".py") and not path.endswith("__main__.py") else None
