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
    # Whether it reaches a library's object, whose state can be neither seen nor undone.
    has_foreign_state: bool = False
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


class Snapshot:
    """The state that some code reaches, as it is now."""

    def __init__(self, reaches: Sequence[Reach]) -> None:
        self._containers = [(each, copy.copy(each)) for r in reaches for each in r.containers]
        # Each an owner, a cell's name, its variables, and which of them matter; None for all.
        self._owners: list[tuple[Any, str, dict[str, Any], set[str] | None]] = []
        for reach in reaches:
            self._owners += ((each, "", _current(each, ""), None) for each in reach.instances)
            for owner, cell_name in reach.namespaces:
                names = _changed_in(owner, cell_name, reach)
                self._owners.append((owner, cell_name, _current(owner, cell_name), names))

    def has_changed(self) -> bool:
        """Whether the code has kept anything, other than something that it loaded on first use."""
        if any(_differs(container, saved) for container, saved in self._containers):
            return True
        return any(
            not (old is None or old is _ABSENT) or isinstance(new, (*CONTAINERS, int, float))
            for *_, old, new in self._reassigned()
        )

    def restore(self) -> None:
        """Undoes all changes since."""
        for container, saved in self._containers:
            if _differs(container, saved):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for owner, name, old, _ in self._reassigned():
            # Past any `__setattr__` of the user's, which a frozen dataclass has.
            plain: Any = type if isinstance(owner, type) else object
            is_dict = type(owner) is dict
            if old is _ABSENT:
                (dict.__delitem__ if is_dict else plain.__delattr__)(owner, name)
            else:
                (dict.__setitem__ if is_dict else plain.__setattr__)(owner, name, old)

    def _reassigned(self) -> Iterator[tuple[Any, str, Any, Any]]:
        for owner, cell_name, saved, names in self._owners:
            current = _current(owner, cell_name)
            for name in saved.keys() | current.keys() if names is None else names:
                old, new = saved.get(name, _ABSENT), current.get(name, _ABSENT)
                if old is not new:
                    yield owner, "cell_contents" if cell_name else name, old, new


@contextlib.contextmanager
def restored(reaches: Sequence[Reach]) -> Iterator[Snapshot]:
    """Within this, the code starts with empty caches. Afterwards, what it changed is undone."""
    snapshot = Snapshot(reaches)
    clear_caches = [clear for reach in reaches for clear in reach.clear_caches]
    for clear in clear_caches:
        clear()
    token = _is_trial.set(True)
    try:
        yield snapshot
    finally:
        _is_trial.reset(token)
        for clear in clear_caches:
            clear()
        snapshot.restore()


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


def _differs(container: Any, saved: Any) -> bool:
    def items(each: Any) -> list[int]:
        return list(map(id, [*each, *each.values()] if isinstance(each, dict) else [*each]))

    if len(container) != len(saved):
        return True
    return container != saved if isinstance(saved, set) else items(container) != items(saved)
