"""Puts definitions in seqio's registries, where `seqio.get_dataset` and T5X find them."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import seqio

from tasks.bridge.descriptions import TaskOrMixture
from tasks.cache import lookup
from tasks.defining.mixture import Mixture
from tasks.defining.per_file import TaskPerFile
from tasks.errors import TaskcacheError, suggestion

Registrable: TypeAlias = TaskOrMixture | TaskPerFile


def register(*definitions: Registrable | Iterable[Registrable]) -> None:
    """Registers tasks and mixtures, with those that a mixture holds as objects.

    All are registered, or none.
    """
    new: dict[str, TaskOrMixture] = {}
    for provider in _flatten(definitions):
        existing = new.get(provider.name) or registered(provider.name)
        if existing is None:
            new[provider.name] = provider
        elif existing is not provider:
            kind = "task" if isinstance(existing, seqio.Task) else "mixture"
            raise TaskcacheError(f"The name '{provider.name}' is taken by another {kind}.")
    for name, provider in new.items():
        (
            seqio.TaskRegistry if isinstance(provider, seqio.Task) else seqio.MixtureRegistry
        ).add_provider(name, provider)
    # Plain seqio tasks look in seqio's list alone.
    seqio.add_global_cache_dirs([lookup.default_folder()])


def registered(name: str) -> TaskOrMixture | None:
    """The task or mixture of this name."""
    for registry in (seqio.MixtureRegistry, seqio.TaskRegistry):
        if name in registry.names():
            return registry.get(name)
    return None


def everything() -> list[TaskOrMixture]:
    """All registered tasks, then all mixtures."""
    return [
        registry.get(name)
        for registry in (seqio.TaskRegistry, seqio.MixtureRegistry)
        for name in registry.names()
    ]


def get(provider: str | TaskOrMixture) -> TaskOrMixture:
    """A task or mixture, given itself or its name."""
    found = registered(provider) if isinstance(provider, str) else provider
    if not isinstance(found, seqio.Task | seqio.Mixture):
        hint = suggestion(str(provider), (known.name for known in everything()))
        raise TaskcacheError(f"No task or mixture is named {provider!r}.{hint}")
    return found


def _flatten(definitions: Iterable[object]) -> Iterator[TaskOrMixture]:
    for definition in definitions:
        if isinstance(definition, Mixture):
            yield from _flatten(
                member for member, _ in definition.entries if not isinstance(member, str)
            )
        if isinstance(definition, seqio.Task | seqio.Mixture):
            yield definition
        elif isinstance(definition, TaskPerFile):
            yield from definition.tasks()
        elif isinstance(definition, Iterable) and not isinstance(definition, str):
            yield from _flatten(definition)
        else:
            raise TaskcacheError(f"register takes tasks and mixtures, but got {definition!r}.")
