"""Turns a mixture's rates into shares, and shares into the rates at which examples are drawn."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import seqio

from tasks.bridge.descriptions import (
    Description,
    MixtureDescription,
    TaskDescription,
    all_rates_zero,
    checked_rate,
)
from tasks.errors import NeedsBuildError, TaskcacheError
from tasks.mixing import delivery, formulas, rates, tree
from tasks.mixing.schedule import Phase
from tasks.mixing.tree import Level
from tasks.preprocessors.steps import function_and_keywords
from tasks.reading import finding
from tasks.reading.request import Request

_SEQIO_RATES = (seqio.mixing_rate_num_examples, seqio.mixing_rate_num_characters)


@dataclasses.dataclass(frozen=True)
class Target:
    """What a mixture asks of one task in one phase, before anything is measured."""

    share: float
    # Those of each level on the way to the task.
    units: list[str]
    rates: list[Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that the schedule needs."""

    tasks: list[TaskDescription]  # Those that are drawn in some phase, by name.
    phases: list[Phase]


class Planner:
    """Plans for one split and set of lengths, measuring each task at most once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._tasks: dict[str, TaskDescription] = {}
        self._levels: dict[MixtureDescription, Level] = {}
        self._deliveries: dict[tuple[str, str], delivery.Delivery] = {}
        self._sizes: dict[tuple[str, str, str], float] = {}
        self._weights: dict[int, tuple[Level, list[tuple[TaskDescription | Level, float]]]] = {}

    @property
    def has_sampled(self) -> bool:
        """Whether some task's examples had to be read to measure it."""
        return any(each.is_sampled for each in self._deliveries.values())

    def plan(
        self, planned: Description, drawn: Mapping[str, tuple[int, int]] | None = None
    ) -> Plan:
        """The plan of a task, a mixture, or phases of them.

        `drawn` has the examples and tokens that each task has given. Phases start from there.
        """
        unit = getattr(planned, "unit", None) or rates.EXAMPLES
        members = _phases_of(planned)
        shares = [self.example_rates(self.resolve(member)) for _, member in members]
        reached = self._reached(drawn or {}, unit, planned.name) if len(members) > 1 else 0
        phases: list[Phase] = []
        start = 0.0
        for (point, member), share in zip(members, shares, strict=True):
            if phases and point > reached:
                mean = self.mean(shares[len(phases) - 1], unit, f"Phases '{planned.name}'")
                start, reached = start + (point - reached) / mean, point
            # Hosts must agree, though their processors may round a power differently.
            phases.append(
                Phase(member.name, start, {k: float(f"{v:.9g}") for k, v in share.items()})
            )
        names = sorted({name for phase in phases for name in phase.rates})
        return Plan([self._tasks[name] for name in names], phases)

    def targets(self, planned: Description) -> dict[str, list[Target]]:
        """By task, its target in each phase."""
        members = _phases_of(planned)
        found: dict[str, list[Target]] = collections.defaultdict(
            lambda: [Target(0.0, [], []) for _ in members]
        )
        for phase, (_, member) in enumerate(members):
            root = self.resolve(member)
            for name, share in self.shares(root).items():
                found[name][phase] = Target(share, [], [])
            for name, unit, rate in _written_rates(root):
                found[name][phase].units.append(unit)
                found[name][phase].rates.append(rate)
        return found

    def _reached(self, drawn: Mapping[str, tuple[int, int]], unit: str, asker: str) -> float:
        examples, tokens = np.array([(0, 0), *drawn.values()]).sum(axis=0).tolist()
        if unit != rates.CHARACTERS or not tokens:
            return examples if unit == rates.EXAMPLES else tokens
        # A task that has been removed counts like the others.
        known = {name: count for name, (count, _) in drawn.items() if name in self._tasks and count}
        known = known or dict.fromkeys(self._tasks, 1)
        return tokens * self.mean(known, unit, asker) / self.mean(known, rates.TOKENS, asker)

    def resolve(self, provider: Description) -> TaskDescription | Level:
        """A task, or the tree of a mixture. It is kept, so that a rate function is asked once."""
        if isinstance(provider, MixtureDescription) and provider not in self._levels:
            self._levels[provider] = tree.resolve(provider, self.request.split)
        root = provider if isinstance(provider, TaskDescription) else self._levels[provider]
        for task in _tasks_of(root):
            if self._tasks.setdefault(task.name, task) != task:
                raise TaskcacheError(
                    f"Mixture '{provider.name}' holds two different tasks named '{task.name}'."
                )
        return root

    def shares(self, member: TaskDescription | Level) -> dict[str, float]:
        """Each task's target: the product of its shares at each level, in that level's unit."""
        if not isinstance(member, Level):
            return {member.name: 1.0}
        return _blend([(self.shares(child), weight) for child, weight in self.weigh(member)])

    def example_rates(self, member: TaskDescription | Level) -> dict[str, float]:
        """The shares of examples that give every member its share of its level's unit."""
        if not isinstance(member, Level):
            return {member.name: 1.0}
        weighed = [(self.example_rates(child), weight) for child, weight in self.weigh(member)]
        if len(weighed) > 1:
            asker = f"Mixture '{member.name}'"
            weighed = [
                (child, weight / self.mean(child, member.unit, asker)) for child, weight in weighed
            ]
        return _blend(weighed)

    def delivery(self, name: str, split: str | None = None) -> delivery.Delivery:
        """What a task delivers."""
        key = name, split or self.request.split
        if key not in self._deliveries:
            self._deliveries[key] = delivery.measure(
                self._tasks[name], dataclasses.replace(self.request, split=key[1])
            )
        return self._deliveries[key]

    def mean(self, example_rates: Mapping[str, float], unit: str, asker: str) -> float:
        """The mean size in `unit` of examples drawn at these rates."""
        if unit == rates.EXAMPLES:
            return 1.0
        if unit == rates.CHARACTERS:
            self._total(
                [self._tasks[name] for name in example_rates], unit, self.request.split, asker
            )
        for name in example_rates:
            if not self.delivery(name).mean(unit):
                raise TaskcacheError(f"{asker} counts {unit}, but '{name}' delivers none.")
        return sum(rate * self.delivery(name).mean(unit) for name, rate in example_rates.items())

    def weigh(self, level: Level) -> list[tuple[TaskDescription | Level, float]]:
        """The level's members whose rate is above 0."""
        if id(level) not in self._weights:
            with finding.naming_all_stale(level.tasks()):
                self._check_sizes_known(level)
            if (
                any(isinstance(rate, rates.UniMax) for _, rate in level.members)
                and level.mixture.has_units
            ):
                values = self._unimax(level)
            else:
                values = [self._rate(level, member, rate) for member, rate in level.members]
            weights = [
                (m, checked_rate(level.name, m.name, v))
                for (m, _), v in zip(level.members, values, strict=True)
            ]
            if not any(weight for _, weight in weights):
                raise all_rates_zero(level.name, [member.name for member, _ in weights])
            self._weights[id(level)] = (
                level,
                [(member, weight) for member, weight in weights if weight],
            )
        return self._weights[id(level)][1]

    def _check_sizes_known(self, level: Level) -> None:
        """Raises one error for all the tasks that the same command would mend."""
        unknown: dict[tuple[str, str | None], list[TaskDescription]] = collections.defaultdict(list)
        first: rates.UnknownSizeError | None = None
        for member, rate in level.members:
            if not isinstance(rate, rates.Rate):
                continue
            for task in _tasks_of(member):
                try:
                    self._total(
                        [task],
                        rate.unit,
                        self._split(level, rate),
                        f"Mixture '{level.name}'",
                        rate.defined_in,
                    )
                except rates.UnknownSizeError as error:
                    first = first or error
                    unknown[rate.unit, error.cache.root if error.cache else None].append(task)
        if first is None:
            return
        (unit, _), tasks = next(iter(unknown.items()))
        if len(tasks) == 1:
            raise first
        flags = ["--enable_char_counts"] if unit == rates.CHARACTERS else []
        command = finding.command(tasks, first.cache, *flags, defined_in=level.mixture.defined_in)
        raise NeedsBuildError(
            f"Mixture '{level.name}' weighs tasks by {unit}, but '{tasks[0].name}' and"
            f" {len(tasks) - 1} more are {first.problem}.",
            remedy=f"{'Add them' if first.cache else 'Cache them'}:  {command}",
        )

    def _split(self, level: Level, rate: rates.Rate) -> str:
        return rate.split or (self.request.split if level.mixture.has_units else "train")

    def _total(
        self,
        tasks: Sequence[TaskDescription],
        unit: str,
        split: str,
        asker: str,
        module: str | None = None,
    ) -> float:
        for task in tasks:
            if (task.name, unit, split) not in self._sizes:
                self._sizes[task.name, unit, split] = rates.size(task, unit, split, asker, module)
        return sum(self._sizes[task.name, unit, split] for task in tasks)

    def _rate(self, level: Level, member: TaskDescription | Level, rate: Any) -> Any:
        if isinstance(rate, rates.BySize):
            return rate.of_size(
                self._total(_tasks_of(member), rate.unit, self._split(level, rate), "")
            )
        if not callable(rate):
            return rate
        if function_and_keywords(rate)[0] in _SEQIO_RATES:
            return _seqio_rate(rate, _tasks_of(member), f"Mixture '{level.name}'")
        return rate((member.mixture if isinstance(member, Level) else member).original)

    def _unimax(self, level: Level) -> list[float]:
        rate = next(rate for _, rate in level.members if isinstance(rate, rates.UniMax))
        for member, other in level.members:
            if not isinstance(other, rates.UniMax) or other.budget != rate.budget:
                raise TaskcacheError(
                    f"Mixture '{level.name}' divides one budget by UniMax, but '{member.name}' has"
                    f" the rate {other!r}. Give all members UniMax with the same budget."
                )
        caps = np.array(
            [
                other.max_epochs * self._deliverable(member, other.split)
                for member, other in level.members
            ]
        )
        if rate.budget > caps.sum() * (1 + 1e-9):
            raise TaskcacheError(
                f"Mixture '{level.name}' has a UniMax budget of {rate.budget:,.0f} characters, but"
                f" its members deliver at most {int(caps.sum() + 1e-6):,} with"
                f" max_epochs={rate.max_epochs}. Lower the budget or raise max_epochs."
            )
        return formulas.unimax(caps, rate.budget).tolist()

    def _deliverable(self, member: TaskDescription | Level, split: str) -> float:
        """The characters that a member delivers before any of its tasks begins a second epoch."""
        if not isinstance(member, Level) and not self.request.sequence_length:
            return self._total([member], rates.CHARACTERS, split, "")
        example_rates = self.example_rates(member)
        deliveries = {name: self.delivery(name, split) for name in example_rates}
        draws = min((deliveries[name].examples or 0) / rate for name, rate in example_rates.items())
        return draws * sum(
            rate * deliveries[name].mean(rates.CHARACTERS) for name, rate in example_rates.items()
        )


def _phases_of(planned: Description) -> Sequence[tuple[float, Description]]:
    return getattr(planned, "phases", ()) or [(0.0, planned)]


def _written_rates(root: TaskDescription | Level) -> Iterator[tuple[str, str, Any]]:
    """Each task with the unit and rate of each level above it."""
    if not isinstance(root, Level):
        return
    for member, rate in root.members:
        yield from ((task.name, root.unit, rate) for task in _tasks_of(member))
        yield from _written_rates(member)


def _tasks_of(member: TaskDescription | Level) -> list[TaskDescription]:
    return list(dict.fromkeys(member.tasks())) if isinstance(member, Level) else [member]


def _blend(parts: list[tuple[dict[str, float], float]]) -> dict[str, float]:
    total = sum(weight for _, weight in parts)
    blended: dict[str, float] = collections.defaultdict(float)
    for shares, weight in parts:
        for name, share in shares.items():
            blended[name] += share * weight / total
    return dict(blended)


class _Pooled:
    """Some tasks, as seqio's own rate functions see one: with their stats summed."""

    def __init__(self, tasks: list[TaskDescription], asker: str, unit: str) -> None:
        self._tasks, self._asker, self._unit = tasks, asker, unit
        self.name = self.cache_dir = asker

    def get_cached_stats(self, split: str) -> "_Pooled":
        self._split = split
        return self

    def __getitem__(self, key: str) -> float:
        sizes = [rates.size(task, self._unit, self._split, self._asker) for task in self._tasks]
        if key == "examples":
            return sum(sizes)
        counts = {task.name: finding.require(task).stats(self._split) for task in self._tasks}
        for name, stats in counts.items():
            if key not in stats:
                raise TaskcacheError(
                    f"{self._asker} weighs '{name}' by '{key}', but its stats have only"
                    f" {sorted(stats)}."
                )
        return sum(stats[key] for stats in counts.values())


def _seqio_rate(rate: Callable[[Any], float], tasks: list[TaskDescription], asker: str) -> float:
    """seqio's own rate, for a mixture too, and with our errors."""
    function, keywords = function_and_keywords(rate)
    if not keywords.get("fallback_to_num_input_examples", True):
        for task in tasks:
            finding.require(task)
    return rate(
        _Pooled(tasks, asker, rates.EXAMPLES if function is _SEQIO_RATES[0] else rates.CHARACTERS)
    )
