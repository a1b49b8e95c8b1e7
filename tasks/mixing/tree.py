"""Resolves a mixture into a tree of the members that have a split, with each level's unit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tasks.bridge.descriptions import MixtureDescription, TaskDescription
from tasks.errors import TaskcacheError
from tasks.mixing import rates


@dataclasses.dataclass(frozen=True)
class Level:
    """One mixture. Its members are tasks and other levels, each with its rate."""

    mixture: MixtureDescription
    unit: str
    members: list[tuple["TaskDescription | Level", Any]]

    @property
    def name(self) -> str:
        """The mixture's name."""
        return self.mixture.name

    def tasks(self) -> Iterator[TaskDescription]:
        """Every task below this level; one that is reached twice comes twice."""
        for member, _ in self.members:
            yield from member.tasks() if isinstance(member, Level) else [member]


def resolve(mixture: MixtureDescription, split: str | None) -> Level:
    """The mixture without the members that lack the split. None keeps all."""
    level = _level(mixture, split)
    if not level.members:
        splits = sorted(mixture.original.splits)
        raise TaskcacheError(
            f"No task of mixture '{mixture.name}' has a split '{split}', only {splits}."
        )
    return level


def _level(mixture: MixtureDescription, split: str | None) -> Level:
    members: list[tuple[TaskDescription | Level, Any]] = []
    for member, rate in mixture.members:
        if isinstance(member, TaskDescription):
            if split is None or split in member.splits:
                members.append((member, rate))
        elif member.phases:
            raise TaskcacheError(
                f"Mixture '{mixture.name}' has the Phases '{member.name}' as a member. Phases go on"
                " top."
            )
        elif (level := _level(member, split)).members:
            members.append((level, rate))
    return Level(mixture, _unit(mixture), members)


def _unit(mixture: MixtureDescription) -> str:
    if not mixture.has_units:
        return rates.EXAMPLES
    first_user: dict[str, str] = {}  # By unit.
    for member, rate in mixture.members:
        unit = rate.unit if isinstance(rate, rates.Rate) else mixture.unit or rates.EXAMPLES
        first_user.setdefault(unit, member.name)
    if mixture.unit is not None:
        first_user.setdefault(mixture.unit, "unit=")
    if len(first_user) > 1:
        clash = " and ".join(f"{unit} ('{name}')" for unit, name in first_user.items())
        raise TaskcacheError(
            f"Mixture '{mixture.name}' has rates in {clash}, which cannot be compared. Numbers"
            " count examples unless the mixture has unit=. Use one unit, or put the members in"
            " mixtures of their own and mix those."
        )
    return next(iter(first_user))
