"""Plain descriptions of tasks and mixtures, ours or seqio's, for the planner, readers and tool.

`describe` is the one place that tells the classes apart. Our subclasses register with it.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import seqio
import tensorflow as tf

from tasks.bridge import seqio_private
from tasks.errors import TaskcacheError

Preprocessor: TypeAlias = Callable[..., tf.data.Dataset]
TaskOrMixture: TypeAlias = seqio.Task | seqio.Mixture


@dataclasses.dataclass(frozen=True, eq=False)
class TaskDescription:
    """A task as it is defined now. Two are equal if they describe the same object."""

    original: seqio.Task  # For the user's own methods and rate functions.
    name: str
    source: seqio.DataSource
    steps_before_cache: tuple[Preprocessor, ...]
    steps_after_cache: tuple[Preprocessor, ...]  # All of them, if the task has no cache.
    supports_caching: bool
    requires_caching: bool
    shuffle_buffer_size: int | None
    # What a subclass of the user's does in its own way.
    has_own_get_dataset: bool
    has_own_reading: bool
    has_own_steps_before_cache: bool
    family: str | None = None  # The name of the `TaskPerFile` that made it.
    check_family: Callable[[str], None] | None = None  # Its `check_members`.
    knows_its_module: bool = False
    defined_in: str | None = None  # The module to import, if Python defined it.
    has_default_features: bool = False
    version: str | None = None  # Stands for the code of the source and the steps.

    @property
    def output_features(self) -> Mapping[str, seqio.Feature]:
        """Asked for late, since default features may have to look at the source."""
        return self.original.output_features

    @property
    def splits(self) -> Sequence[str]:
        """Asked for late, since a TFDS source may have to open its dataset."""
        return self.original.splits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskDescription) and self.original is other.original

    def __hash__(self) -> int:
        return id(self.original)


@dataclasses.dataclass(frozen=True, eq=False)
class MixtureDescription:
    """A mixture as it is defined now, without the members whose rate is the number 0."""

    original: seqio.Mixture
    name: str
    members: tuple[tuple["Description", Any], ...]  # Each with a number or a rate function.
    sample_fn: seqio.SampleFn | None
    has_own_get_dataset: bool
    has_units: bool = False  # Otherwise every rate is a share of examples, as in seqio.
    unit: str | None = None  # What numbers count, if the user said.
    stop_on_empty: bool = False
    phases: tuple[tuple[float, "Description"], ...] = ()  # Each member with its start, in `unit`.
    defined_in: str | None = None


Description: TypeAlias = TaskDescription | MixtureDescription


@functools.singledispatch
def describe(definition: Any, within: tuple[str, ...] = ()) -> Any:
    """The `Description` of a task or mixture, which is a member of the mixtures named `within`."""
    raise TaskcacheError(f"{definition!r} is not a task or a mixture.")


@describe.register
def describe_seqio_task(task: seqio.Task, within: tuple[str, ...] = ()) -> TaskDescription:
    """What any task has."""
    try:
        steps = tuple(task.preprocessors)
    except ValueError as error:
        raise TaskcacheError(str(error)) from None
    is_cache = [isinstance(step, seqio.CacheDatasetPlaceholder) for step in steps]
    cache = is_cache.index(True) if any(is_cache) else None
    return TaskDescription(
        original=task,
        name=task.name,
        source=task.source,
        steps_before_cache=() if cache is None else steps[:cache],
        steps_after_cache=steps if cache is None else steps[cache + 1 :],
        supports_caching=task.supports_caching,
        requires_caching=task.requires_caching,
        shuffle_buffer_size=task.shuffle_buffer_size,
        has_own_get_dataset=type(task).get_dataset is not seqio.Task.get_dataset,
        has_own_reading=seqio_private.overrides_reading(task),
        has_own_steps_before_cache=seqio_private.overrides_precache(task),
    )


@describe.register
def describe_seqio_mixture(
    mixture: seqio.Mixture, within: tuple[str, ...] = ()
) -> MixtureDescription:
    """What any mixture has."""
    path = path_to(mixture, within)
    listed = members_of(mixture)
    drawn = [
        (describe(member, path), rate)
        for member, rate in listed
        if callable(rate) or checked_rate(mixture.name, member.name, rate) > 0
    ]
    if not drawn:
        raise all_rates_zero(mixture.name, [member.name for member, _ in listed])
    return MixtureDescription(
        original=mixture,
        name=mixture.name,
        members=tuple(drawn),
        sample_fn=seqio_private.own_sample_fn(mixture),
        has_own_get_dataset=type(mixture).get_dataset is not seqio.Mixture.get_dataset,
    )


@functools.singledispatch
def members_of(mixture: seqio.Mixture) -> list[tuple[TaskOrMixture, Any]]:
    """All of a mixture's direct members, each with its rate."""
    return seqio_private.mixture_members(mixture)


def path_to(mixture: seqio.Mixture, within: tuple[str, ...]) -> tuple[str, ...]:
    """The names of the mixtures that lead to this one, and its own. Raises for a cycle."""
    if mixture.name in within:
        cycle = " -> ".join([*within[within.index(mixture.name) :], mixture.name])
        raise TaskcacheError(f"Mixture '{mixture.name}' contains itself: {cycle}.")
    return (*within, mixture.name)


def checked_rate(mixture: str, member: str, rate: Any) -> float:
    """A rate as a float, once it is known to be finite and not negative."""
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise TaskcacheError(
            f"Mixture '{mixture}' gives '{member}' the rate {rate!r}. A rate must be a finite"
            " number, 0 or more."
        )
    return float(rate)


def all_rates_zero(mixture: str, members: list[str]) -> TaskcacheError:
    """The error for a mixture with nothing to draw."""
    names = ", ".join(members)
    return TaskcacheError(f"Mixture '{mixture}' gives all its members the rate 0: {names}.")
