"""Every use of gin's private names. pyproject.toml holds the versions that these are true of."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gin import config

Configurable: TypeAlias = config.Configurable
Reference: TypeAlias = config.ConfigurableReference
UnknownReference: TypeAlias = config._UnknownConfigurableReference

MACRO, CONSTANT = "gin.macro", "gin.constant"


def bindings() -> dict[tuple[str, str], dict[str, Any]]:
    """gin's own table: `{(scope, selector): {parameter: value}}`."""
    return config._CONFIG


def selectors() -> list[str]:
    """The full name of every configurable."""
    return [selector for selector, _ in config._REGISTRY.items()]


def by_selector(selector: str) -> Configurable:
    """The configurable of this full name."""
    return config._REGISTRY[selector]


def by_object(function: Callable[..., Any], under_decorators: bool = False) -> Configurable | None:
    """The configurable that a function or class is, as registered or as gin wrapped it."""
    try:
        return config._inverse_lookup(function, under_decorators)
    except TypeError:  # Unhashable, so never registered.
        return None


def file_context() -> contextlib.AbstractContextManager[config.ParseContext]:
    """Holds the imports of one gin file while it is parsed."""
    return config._parse_scope()


def is_dynamic(context: config.ParseContext) -> bool:
    """Whether the file has asked for dynamic registration."""
    return context._dynamic_registration


def record_imports(context: config.ParseContext) -> None:
    """Makes `gin.config_str` show a parsed file's imports."""
    config._IMPORTS.update(context.imports)


def search_paths() -> list[str]:
    """The folders that `gin.add_config_file_search_path` has added, after ''."""
    return list(config._LOCATION_PREFIXES)


def accepts(configurable: Configurable, parameter: str) -> bool:
    """Whether gin would let this parameter be bound."""
    listed = parameter in (configurable.allowlist or [parameter]) and parameter not in (
        configurable.denylist or ()
    )
    return listed and config._might_have_parameter(configurable.wrapper, parameter)


def parameters(configurable: Configurable) -> list[str]:
    """The names of a configurable's parameters."""
    wrapped: Any = configurable.wrapped
    function = wrapped.__init__ if inspect.isclass(wrapped) else wrapped
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # Written in C.
        return []


@contextlib.contextmanager
def unlocked() -> Iterator[None]:
    """`gin.unlock_config`, which also locks again after an error."""
    was_locked = config.config_is_locked()
    config._set_config_is_locked(False)
    try:
        yield
    finally:
        config._set_config_is_locked(was_locked)
