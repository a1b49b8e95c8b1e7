"""A `seqio.Mixture` whose rates have units, and whose members may be patterns or defined later."""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import seqio
import tensorflow as tf

from tasks.batching import converters
from tasks.bridge import descriptions, seqio_private
from tasks.bridge.descriptions import MixtureDescription, TaskOrMixture, describe, members_of
from tasks.core.definition import Definition
from tasks.errors import TaskcacheError, suggestion
from tasks.mixing import datasets, features, rates, tree
from tasks.mixing.mix import Mix
from tasks.mixing.plan import Planner
from tasks.preprocessors.steps import function_and_keywords
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.reading.request import Request

Member: TypeAlias = str | TaskOrMixture


class Mixture(Definition, seqio_private.MixtureAttributes, seqio.Mixture):
    """Tasks and other mixtures, drawn at rates.

    Args:
        name: the mixture's name.
        tasks: members, each alone or as `(member, rate)`. A member is a task, a mixture, the name
            of one, or a regex that matches whole names of tasks.
        default_rate: the rate of members that have none: a number, or a function of the member.
        sample_fn: as in seqio. It takes the place of the schedule, and gets rates in examples.
        source_info: as in seqio.
        unit: what numbers and plain functions count: "examples" (the default), "tokens" or
            "characters".
        stop_on_empty: whether a finite pass ends with its first task, and not with its last.
    """

    # seqio's constructor is not called, because it needs every member to exist already.
    def __init__(
        self,
        name: str,
        tasks: Sequence[Member | tuple[Member, Any]],
        default_rate: Any = None,
        sample_fn: seqio.SampleFn | None = None,
        source_info: seqio.SourceInfo | None = None,
        *,
        unit: str | None = None,
        stop_on_empty: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TaskcacheError(f"A mixture's first argument is its name, but is {name!r}.")
        self._own_name, self._own_source_info = name, source_info
        self.sample_fn, self.unit, self.stop_on_empty = sample_fn, unit, stop_on_empty
        if unit not in (None, *rates.UNITS):
            raise TaskcacheError(
                f"Mixture '{name}': unit must be one of {rates.UNITS}, but is {unit!r}."
            )
        if (
            isinstance(tasks, str | Mapping)
            or not isinstance(tasks, Iterable)
            or not (tasks := list(tasks))
        ):
            raise TaskcacheError(f"Mixture '{name}' needs a list of members, but has {tasks!r}.")
        self.entries = [self._entry(entry, default_rate) for entry in tasks]

    def _entry(self, entry: Any, default_rate: Any) -> tuple[Member, Any]:
        member, rate = (
            entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, default_rate)
        )
        if not isinstance(member, str | seqio.Task | seqio.Mixture):
            raise TaskcacheError(
                f"Mixture '{self.name}': {member!r} is not a task, a mixture or a name."
            )
        label = getattr(member, "name", member)
        if rate is None:
            raise TaskcacheError(
                f"Mixture '{self.name}' has no rate for '{label}'. Give it one, or a default_rate."
            )
        if isinstance(function_and_keywords(rate)[0], type):
            kind = function_and_keywords(rate)[0].__name__
            raise TaskcacheError(
                f"Mixture '{self.name}' has the class {kind} as a rate. Write {kind}()."
            )
        if not callable(rate):
            descriptions.checked_rate(self.name, label, rate)
        return member, rate

    @property
    def name(self) -> str:
        return self._own_name

    @property
    def source_info(self) -> seqio.SourceInfo | None:
        return self._own_source_info

    def members(self) -> list[tuple[TaskOrMixture, Any]]:
        """The direct members as the registries have them now, each with its rate."""
        members: dict[str, tuple[TaskOrMixture, Any]] = {}
        for entry, rate in self.entries:
            for member in self._find(entry):
                if member.name in members:
                    raise TaskcacheError(f"Mixture '{self.name}' lists '{member.name}' twice.")
                members[member.name] = member, rate
        return list(members.values())

    def _find(self, member: Member) -> list[TaskOrMixture]:
        if not isinstance(member, str):
            return [member]
        for registry in (seqio.TaskRegistry, seqio.MixtureRegistry):
            if member in registry.names():
                return [registry.get(member)]
        try:
            names = sorted(filter(re.compile(member).fullmatch, seqio.TaskRegistry.names()))
        except re.error as error:
            raise TaskcacheError(
                f"Mixture '{self.name}': '{member}' is neither a name nor a regex ({error})."
            ) from None
        if not names:
            known = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
            hint = suggestion(member, set(known) - {self.name})
            raise TaskcacheError(
                f"Mixture '{self.name}' lists '{member}', which matches no task or mixture.{hint}"
            )
        return [seqio.TaskRegistry.get(name) for name in names]

    @property
    def tasks(self) -> list[seqio.Task]:
        return sorted(set(_all_tasks(self, ())), key=lambda task: task.name)

    @property
    def output_features(self) -> Mapping[str, seqio.Feature]:
        """Those of the tasks that no rate of 0 leaves out. It reads no stats."""
        drawn = sorted(tree.resolve(describe(self), None).tasks(), key=lambda task: task.name)
        return features.united(task.output_features for task in drawn)

    @property
    def rate_per_task_name(self) -> Mapping[str, Any]:
        return {member.name: rate for member, rate in self.members()}

    def rates_in_examples(self) -> dict[str, Any]:
        """The members' rates for seqio's helpers, which put them in a plain `seqio.Mixture`."""
        unit = tree.resolve(describe(self), None).unit
        if unit != rates.EXAMPLES or isinstance(self, Phases):
            loses = "phases" if isinstance(self, Phases) else f"shares of {unit}"
            raise TaskcacheError(
                f"seqio's helpers make a plain seqio.Mixture, which would turn the {loses} of"
                f" '{self.name}' into shares of examples. Give the helper each task, and put the"
                " new tasks in a tasks.Mixture."
            )
        return dict(self.rate_per_task_name)

    @property
    def total_rate(self) -> float:
        planner = Planner(Request())
        level = planner.resolve(describe(self))
        assert isinstance(level, tree.Level)
        return sum(weight for _, weight in planner.weigh(level))

    def get_rate(self, task: seqio.Task) -> float:
        """As in seqio: the task's part of `total_rate`, in the rates' own unit."""
        return self.shares().get(task.name, 0.0) * self.total_rate

    def shares(
        self, split: str = "train", sequence_length: Mapping[str, int] | None = None
    ) -> dict[str, float]:
        """The target `{task name: share}`, in the rates' own unit.

        Args:
            split: the split to be read.
            sequence_length: matters to UniMax alone, whose cap leaves out what is trimmed.
        """
        planner = Planner(Request(sequence_length, split))
        return planner.shares(planner.resolve(describe(self)))

    def get_dataset(
        self,
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        num_epochs: int | None = None,
        copy_pretokenized: bool = False,
        compute_stats_empirically: bool = False,
        log_mixing_proportions: bool = True,
        passthrough_features: Sequence[str] | None = None,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> tf.data.Dataset:
        """As `seqio.Mixture.get_dataset`. `tasks.report` shows what seqio would log."""
        keep = list(passthrough_features or ())
        if copy_pretokenized:
            keep += [name + PRETOKENIZED for name in self.output_features]
        request = Request(
            sequence_length,
            str(split),
            use_cached,
            shuffle,
            shard_info,
            num_epochs,
            trim_output_features,
            try_in_mem_cache=try_in_mem_cache,
            keep=keep,
        )

        def read(request: Request) -> tf.data.Dataset:
            mix = Mix(self.name, plan, request, self.stop_on_empty)
            return datasets.mixed(mix, None if seed is None else int(seed), self.sample_fn)

        plan = Planner(request).plan(describe(self))
        declared = features.united(task.output_features for task in plan.tasks)
        return converters.for_any_converter(self.name, declared, request, read)


class Phases(Mixture):
    """A mixture whose rates change at given points of training.

    Each task reads on from phase to phase.

    Args:
        name: the mixture's name.
        starts: `{point: mixture or task}`, the first at 0. A point counts what all hosts together
            have received.
        unit: what points count: "tokens", "examples" or "characters".
        stop_on_empty: as for `Mixture`.
    """

    def __init__(
        self,
        name: str,
        starts: Mapping[float, Member],
        unit: str = rates.TOKENS,
        *,
        stop_on_empty: bool = False,
    ) -> None:
        points = list(starts) if isinstance(starts, Mapping) else []
        if (
            not all(isinstance(p, numbers.Real) and 0 <= float(p) < math.inf for p in points)
            or 0 not in points
        ):
            raise TaskcacheError(
                f"Phases '{name}' needs starts={{0: mixture, point: mixture, ...}}, but has"
                f" {starts!r}."
            )
        self.starts = dict(sorted(starts.items(), key=lambda item: item[0]))
        super().__init__(
            name,
            list(dict.fromkeys(self.starts.values())),
            1,
            unit=unit,
            stop_on_empty=stop_on_empty,
        )

    def phases(self) -> list[tuple[float, TaskOrMixture]]:
        """Each phase's start and mixture, in order."""
        found = [(point, member, self._find(member)) for point, member in self.starts.items()]
        for _, member, matches in found:
            if len(matches) > 1 or isinstance(matches[0], Phases):
                raise TaskcacheError(
                    f"Phases '{self.name}': a phase is one task or Mixture, and '{member}' is not."
                )
        return [(point, matches[0]) for point, _, matches in found]

    def shares(
        self, split: str = "train", sequence_length: Mapping[str, int] | None = None, at: float = 0
    ) -> dict[str, float]:
        """The shares of the phase that holds the point `at`."""
        planner = Planner(Request(sequence_length, split))
        begun = [member for point, member in self.phases() if point <= at]
        return planner.shares(planner.resolve(describe(begun[-1])))


@members_of.register
def _members_of(mixture: Mixture) -> list[tuple[TaskOrMixture, Any]]:
    return mixture.members()


@describe.register
def _describe(mixture: Mixture, within: tuple[str, ...] = ()) -> MixtureDescription:
    common = descriptions.describe_seqio_mixture(mixture, within)
    members = {member.name: member for member, _ in common.members}
    phases = mixture.phases() if isinstance(mixture, Phases) else []
    return dataclasses.replace(
        common,
        has_own_get_dataset=type(mixture).get_dataset is not Mixture.get_dataset,
        has_units=True,
        unit=mixture.unit,
        stop_on_empty=mixture.stop_on_empty,
        phases=tuple((point, members[member.name]) for point, member in phases),
        defined_in=mixture.defined_in,
    )


def _all_tasks(mixture: seqio.Mixture, within: tuple[str, ...]) -> Iterator[seqio.Task]:
    """Every task below a mixture, whatever its rate."""
    path = descriptions.path_to(mixture, within)
    for member, _ in members_of(mixture):
        yield from [member] if isinstance(member, seqio.Task) else _all_tasks(member, path)
