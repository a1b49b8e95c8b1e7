"""The rate functions, and a task's size in each unit."""

import math
import numbers
from typing import ClassVar

import seqio

from tasks.bridge.descriptions import (
    TaskDescription,
    TaskOrMixture,
    describe,
)
from tasks.cache import stats
from tasks.cache.folder import Cache
from tasks.core.definition import Definition
from tasks.errors import NeedsBuildError, TaskcacheError
from tasks.mixing import formulas
from tasks.reading import finding

EXAMPLES, TOKENS, CHARACTERS = UNITS = ("examples", "tokens", "characters")


class UnknownSizeError(NeedsBuildError):
    """Caching would tell the size. `cache` is the one that is there, if any."""

    def __init__(self, cause: str, remedy: str | None, problem: str, cache: Cache | None) -> None:
        super().__init__(cause, remedy=remedy)
        self.problem, self.cache = problem, cache


def size(
    task: TaskDescription, unit: str, split: str, asker: str, defined_in: str | None = None
) -> float:
    """How many of `unit` one epoch of a task holds, before the steps after its cache.

    Args:
        task: the task to measure.
        unit: one of `UNITS`.
        split: the split to count.
        asker: who weighs the task, for errors, as "Mixture 'pretrain'".
        defined_in: a module that defines the task, for the command in errors.
    """
    needed_by = f"{asker} weighs tasks by {unit}, but "
    flags = ["--enable_char_counts"] if unit == CHARACTERS else []
    try:
        cache = finding.require(task, needed_by, flags, defined_in)
    except finding.NotCachedError as error:
        known = task.original.num_input_examples(split) if unit == EXAMPLES else None
        if known is not None and math.isfinite(known):
            return known
        if not task.supports_caching:
            raise
        raise UnknownSizeError(error.cause, error.remedy, "not cached", None) from None
    found = stats.sizes(task.output_features, cache.stats(split))[UNITS.index(unit)]
    if found is not None:
        return found
    if unit == TOKENS:
        raise TaskcacheError(
            f"{needed_by}the cache of '{task.name}' holds no tokens. Tokenize before the cache."
        )
    if not stats.countable_features(task.output_features, cache.info(split)):
        raise TaskcacheError(
            f"{needed_by}no cached output feature of '{task.name}' is text or decodes to text."
        )
    raise UnknownSizeError(
        f"{needed_by}'{task.name}' was cached without character counts.",
        f"Add them:  {finding.command([task], cache, *flags, defined_in=defined_in)}",
        "cached without character counts",
        cache,
    )


class Rate(Definition):
    """A rate with a unit."""

    unit: ClassVar[str]
    split: str | None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{type(self).__name__}({arguments})"


class BySize(Rate):
    """`min(size * scale, maximum) ** (1 / temperature)`.

    Args:
        temperature: 1 weighs by size; higher values move towards equal shares.
        maximum: sizes above this count as this much.
        scale: multiplies the size.
        split: the split whose size counts. By default the one being read; "train" in a plain
            `seqio.Mixture`.
    """

    def __init__(
        self,
        temperature: float = 1.0,
        maximum: float | None = None,
        scale: float = 1.0,
        split: str | None = None,
    ) -> None:
        _check_positive(
            self, temperature=temperature, maximum=1 if maximum is None else maximum, scale=scale
        )
        self.temperature, self.maximum, self.scale, self.split = temperature, maximum, scale, split

    def of_size(self, total: float) -> float:
        """The rate of a member of this size."""
        return formulas.tempered(total, self.temperature, self.maximum, self.scale)

    def __call__(self, member: TaskOrMixture) -> float:
        tasks = map(describe, seqio.get_subtasks(member))
        return self.of_size(
            sum(
                size(task, self.unit, self.split or "train", repr(self), self.defined_in)
                for task in tasks
            )
        )


class Examples(BySize):
    """Weighs by cached examples. Without a cache, it asks the source for its size."""

    unit = EXAMPLES


class Tokens(BySize):
    """Weighs by the cached tokens of all output features."""

    unit = TOKENS


class Characters(BySize):
    """Weighs by the characters of all output features, which `--enable_char_counts` counts."""

    unit = CHARACTERS


class UniMax(Rate):
    """Gives members equal parts of a budget, but repeats none over `max_epochs` times.

    Args:
        budget: how many characters the model will receive in all.
        max_epochs: how often a member's characters, less any that are trimmed, may be delivered.
        split: the split whose size counts.
    """

    unit = CHARACTERS

    def __init__(self, budget: float, max_epochs: float = 1, split: str = "train") -> None:
        _check_positive(self, budget=budget, max_epochs=max_epochs)
        self.budget, self.max_epochs, self.split = budget, max_epochs, split

    def __call__(self, member: TaskOrMixture) -> float:
        raise TaskcacheError(
            f"UniMax needs all members at once, and a plain seqio.Mixture asks for '{member.name}'"
            " alone. Use tasks.Mixture."
        )


def _check_positive(rate: Rate, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, numbers.Real) or not float(value) > 0:
            raise TaskcacheError(
                f"{type(rate).__name__}: {name} must be a number above 0, but is {value!r}."
            )
