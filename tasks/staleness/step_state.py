"""What the user's steps change as they run: counters, sets of seen texts, lazy attributes.

Such state counts as it was before any step ran. And a trial run of the steps must not leave any
behind, or a step that drops what it has seen would drop those examples for good.
"""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

CONTAINERS = (list, dict, set, collections.deque)

_ABSENT = object()
_is_trial = contextvars.ContextVar("is_trial", default=False)
# By id, an object and what the steps may change of it. Holding the object keeps its id from reuse.
_variables_before: dict[int, tuple[Any, dict[str, Any]]] = {}
_contents_before: dict[int, tuple[Any, Any]] = {}


@dataclasses.dataclass
class Reach:
    """The mutable things that some code can reach."""

    instances: list[Any] = dataclasses.field(default_factory=list)
    # Modules' globals, cells, classes and functions, each with the name that code knows a cell by.
    namespaces: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    containers: list[Any] = dataclasses.field(default_factory=list)
    named_containers: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    clear_caches: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # The names of the variables and attributes that the code assigns, and changes in place.
    assigned: set[str] = dataclasses.field(default_factory=set)
    mutated: set[str] = dataclasses.field(default_factory=set)


def variables_of(owner: Any, cell_name: str = "") -> dict[str, Any]:
    """The variables of a namespace or the attributes of an instance, before any step ran."""
    _, before = _variables_before.get(id(owner), (None, {}))
    variables = _current(owner, cell_name) | before
    return {name: value for name, value in variables.items() if value is not _ABSENT}


def contents_of(container: Any) -> Any:
    """A container as it was before any step ran."""
    return _contents_before.get(id(container), (None, container))[1]


def remember(reach: Reach) -> None:
    """Call this before the code runs. A run that will be undone needs nothing remembered."""
    if _is_trial.get():
        return
    owners = [*reach.namespaces, *((instance, "") for instance in reach.instances)]
    for owner, cell_name in owners:
        _, before = _variables_before.setdefault(id(owner), (owner, {}))
        current = _current(owner, cell_name)
        for name in _changed_in(owner, cell_name, reach):
            before.setdefault(name, current.get(name, _ABSENT))
    names = reach.mutated | reach.assigned
    changed = [each for name, each in reach.named_containers if name in names]
    # Reading one changes it.
    changed += (each for each in reach.containers if isinstance(each, collections.defaultdict))
    while changed:
        container = changed.pop()
        if id(container) not in _contents_before:
            _contents_before[id(container)] = container, copy.copy(container)
            items = container.values() if isinstance(container, dict) else container
            changed += (item for item in items if isinstance(item, CONTAINERS))


@contextlib.contextmanager
def restored(reaches: Sequence[Reach]) -> Iterator[None]:
    """Within this, the code starts with empty caches. Afterwards, what it changed is undone."""
    containers = [(each, copy.copy(each)) for reach in reaches for each in reach.containers]
    instances = [(each, _current(each, "")) for reach in reaches for each in reach.instances]
    namespaces = [
        (owner, cell_name, _current(owner, cell_name), _changed_in(owner, cell_name, reach))
        for reach in reaches
        for owner, cell_name in reach.namespaces
    ]
    clear_caches = [clear for reach in reaches for clear in reach.clear_caches]
    for clear in clear_caches:
        clear()
    token = _is_trial.set(True)
    try:
        yield
    finally:
        _is_trial.reset(token)
        for clear in clear_caches:
            clear()
        for container, saved in containers:
            _refill(container, saved)
        for instance, saved in instances:
            _reassign(instance, "", saved, saved.keys() | _current(instance, "").keys())
        for owner, cell_name, saved, names in namespaces:
            _reassign(owner, cell_name, saved, names)


def _changed_in(owner: Any, cell_name: str, reach: Reach) -> set[str]:
    return reach.assigned & {cell_name} if cell_name else reach.assigned


def _current(owner: Any, cell_name: str) -> dict[str, Any]:
    if type(owner) is dict:
        return dict(owner)
    variables = dict(getattr(owner, "__dict__", {}))
    if isinstance(owner, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            variables[cell_name] = owner.cell_contents
    elif not isinstance(owner, type | types.FunctionType | types.ModuleType):
        for base in type(owner).__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        variables[name] = slot.__get__(owner)
    return variables


def _reassign(owner: Any, cell_name: str, saved: dict[str, Any], names: set[str]) -> None:
    current = _current(owner, cell_name)
    for name in names:
        value = saved.get(name, _ABSENT)
        if current.get(name, _ABSENT) is value:
            continue
        # Past any `__setattr__` of the user's, which a frozen dataclass has.
        plain: Any = dict if type(owner) is dict else type if isinstance(owner, type) else object
        assign = plain.__setitem__ if plain is dict else plain.__setattr__
        delete = plain.__delitem__ if plain is dict else plain.__delattr__
        target = "cell_contents" if cell_name else name
        if value is _ABSENT:
            delete(owner, target)
        else:
            assign(owner, target, value)


def _refill(container: Any, saved: Any) -> None:
    def items(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else each))

    is_same = container == saved if isinstance(saved, set) else items(container) == items(saved)
    if not is_same:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)
