"""Resolves a mixture, ours or a plain seqio one, into a tree of members with checked rates."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

import seqio

from tasks import seqio_private
from tasks.errors import TaskcacheError
from tasks.mixing import rates

Provider: TypeAlias = seqio.Task | seqio.Mixture


@dataclasses.dataclass(frozen=True)
class Level:
    """One mixture. Its members are tasks and other levels, each with a number or a rate function."""

    mixture: seqio.Mixture
    unit: str
    members: list[tuple["seqio.Task | Level", Any]]

    @property
    def name(self) -> str:
        """The mixture's name."""
        return self.mixture.name

    def tasks(self) -> Iterator[seqio.Task]:
        """Every task below this level; one that is reached twice comes twice."""
        for member, _ in self.members:
            yield from member.tasks() if isinstance(member, Level) else [member]


def members_of(mixture: seqio.Mixture) -> list[tuple[Provider, Any]]:
    """A mixture's direct members, each with its rate."""
    return mixture.members() if is_ours(mixture) else seqio_private.mixture_members(mixture)


def is_ours(mixture: seqio.Mixture) -> bool:
    """Whether the mixture is a `tasks.Mixture`, whose rates have units."""
    return hasattr(mixture, "members")


def all_tasks(mixture: seqio.Mixture, path: tuple[str, ...] = ()) -> Iterator[seqio.Task]:
    """Every task below a mixture, whatever its rate."""
    path = _descend(mixture, path)
    for member, _ in members_of(mixture):
        yield from [member] if isinstance(member, seqio.Task) else all_tasks(member, path)


def resolve(mixture: seqio.Mixture, split: str | None, path: tuple[str, ...] = ()) -> Level:
    """The mixture without the members whose rate is the number 0, or that lack the split."""
    path = _descend(mixture, path)
    listed = members_of(mixture)
    weighed = [(member, rate) for member, rate in listed if callable(rate) or checked(mixture, member.name, rate) > 0]
    if not weighed:
        raise all_zero(mixture, [member.name for member, _ in listed])
    members: list[tuple[seqio.Task | Level, Any]] = []
    for member, rate in weighed:
        if isinstance(member, seqio.Task):
            members += [(member, rate)] if split is None or split in member.splits else []
        elif hasattr(member, "phases"):
            raise TaskcacheError(
                f"Mixture '{mixture.name}' has the Phases '{member.name}' as a member. Phases go on top."
            )
        elif (level := resolve(member, split, path)).members:
            members.append((level, rate))
    if not members and len(path) == 1:
        raise TaskcacheError(
            f"No task of mixture '{mixture.name}' has a split '{split}', only {sorted(mixture.splits)}."
        )
    return Level(mixture, _unit(mixture, weighed), members)


def checked(mixture: seqio.Mixture, member: str, rate: Any) -> float:
    """A rate as a float, once it is known to be finite and not negative."""
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise TaskcacheError(
            f"Mixture '{mixture.name}' gives '{member}' the rate {rate!r}. A rate must be a finite number, 0 or more."
        )
    return float(rate)


def all_zero(mixture: seqio.Mixture, names: list[str]) -> TaskcacheError:
    """The error for a mixture with nothing to draw."""
    return TaskcacheError(f"Mixture '{mixture.name}' gives all its members the rate 0: {', '.join(names)}.")


def _descend(mixture: seqio.Mixture, path: tuple[str, ...]) -> tuple[str, ...]:
    if mixture.name in path:
        cycle = " -> ".join([*path[path.index(mixture.name) :], mixture.name])
        raise TaskcacheError(f"Mixture '{mixture.name}' contains itself: {cycle}.")
    return (*path, mixture.name)


def _unit(mixture: seqio.Mixture, members: list[tuple[Provider, Any]]) -> str:
    if not is_ours(mixture):
        return rates.EXAMPLES
    example: dict[str, str] = {}
    for member, rate in members:
        default = mixture.unit or rates.EXAMPLES
        example.setdefault(rate.unit if isinstance(rate, rates.Rate) else default, member.name)
    if mixture.unit is not None:
        example.setdefault(mixture.unit, "unit=")
    if len(example) > 1:
        clash = " and ".join(f"{unit} ('{name}')" for unit, name in example.items())
        raise TaskcacheError(
            f"Mixture '{mixture.name}' has rates in {clash}, which cannot be compared. Numbers count examples unless"
            " the mixture has unit=. Use one unit, or put the members in mixtures of their own and mix those."
        )
    return next(iter(example))
