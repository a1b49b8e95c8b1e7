"""The names under which our own steps, sources and vocabularies enter a fingerprint.

Users' caches and saved states hold hashes of them, so they never change, whatever becomes of the
Python name or its module.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named")
_NAMES: dict[Any, str] = {}


def stable_name(name: str) -> Callable[[_Named], _Named]:
    """Decorates a function or class of ours. Put it below any other decorator."""

    def register(definition: _Named) -> _Named:
        _NAMES[definition] = name
        return definition

    return register


def package_and_name(definition: Any, module: str) -> tuple[str, str]:
    """What stands for a library's function or class, whose code is in `module`."""
    if definition in _NAMES:
        return "tasks", _NAMES[definition]
    return module.partition(".")[0], definition.__name__
