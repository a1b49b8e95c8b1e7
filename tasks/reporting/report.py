"""The plan of a mixture, in the figures that a person checks."""

import collections
import math
from collections.abc import Mapping

import numpy as np

from tasks.batching import arrangement
from tasks.bridge.descriptions import (
    TaskDescription,
    TaskOrMixture,
    describe,
)
from tasks.cache import stats
from tasks.cache.build import Build
from tasks.core import randomness
from tasks.defining import registry
from tasks.errors import TaskcacheError
from tasks.mixing import features, rates
from tasks.mixing.plan import Plan, Planner
from tasks.preprocessors.loss_masks import has_mask
from tasks.reading import finding
from tasks.reading.request import Request
from tasks.reporting.figures import MANY_EPOCHS, Figures, TaskFigures

_FILL_EXAMPLES = 8192


class Report(Figures):
    """The figures, which `to_html` and a notebook also show as a page."""

    def to_html(self) -> str:
        """One self-contained page."""
        from tasks.reporting import page  # Matplotlib is slow to import.

        return page.document(self)

    def _repr_html_(self) -> str:
        from tasks.reporting import page

        return page.fragment(self)


def report(
    mixture: str | TaskOrMixture,
    sequence_length: Mapping[str, int],
    budget: float | None = None,
    split: str = "train",
) -> Report:
    """What training on a mixture or task will deliver.

    It reads stats, indexes, and at most a small sample.

    Args:
        mixture: a task or mixture, or its name.
        sequence_length: the length of each feature.
        budget: how many tokens training will take, on all hosts together. Epochs need it.
        split: the split to be read.
    """
    provider = describe(registry.get(mixture))
    if budget is not None and not 0 < budget < math.inf:
        raise TaskcacheError(f"budget must be a number of tokens above 0, but is {budget!r}.")
    planner = Planner(Request(sequence_length, split))
    plan = planner.plan(provider)
    features.check(provider.name, features.required_by(plan.tasks))
    deliveries = {task.name: planner.delivery(task.name) for task in plan.tasks}
    known = {name for delivery in deliveries.values() for name in delivery.lengths}
    if not sequence_length or not sequence_length.keys() <= known:
        raise TaskcacheError(
            f"A report needs lengths for some of {sorted(known)}, but has {sequence_length!r}."
        )
    drawn = _drawn(provider.name, planner, plan, budget)
    totals = {
        unit: sum(count * deliveries[name].mean(unit) for name, count in drawn.items())
        for unit in rates.UNITS
    }
    has_characters = (
        all(delivery.characters is not None for delivery in deliveries.values())
        and totals[rates.CHARACTERS]
    )
    figures = []
    for task in plan.tasks:
        delivery, count = deliveries[task.name], drawn[task.name]
        sizes, unknown, dropped = _cached(task, split)
        epochs = count / delivery.examples if budget and delivery.examples else None
        is_chat = has_mask(task.output_features)
        bins = {
            name: np.log2(np.maximum(lengths, 1)).astype(int)
            for name, lengths in delivery.lengths.items()
        }
        figures.append(
            TaskFigures(
                task.name,
                *sizes,
                example_share=count / totals[rates.EXAMPLES],
                token_share=count * delivery.tokens / totals[rates.TOKENS],
                character_share=(
                    count * delivery.mean(rates.CHARACTERS) / totals[rates.CHARACTERS]
                    if has_characters
                    else None
                ),
                epochs=epochs,
                trimmed_share=delivery.trimmed / max(delivery.tokens + delivery.trimmed, 1e-9),
                trimmed_tokens=count * delivery.trimmed if budget else None,
                shortened_share=delivery.shortened / (1 + delivery.dropped) if is_chat else None,
                dropped_share=delivery.dropped / (1 + delivery.dropped) if is_chat else None,
                unknown_share=unknown,
                repeated=bool(epochs and epochs > MANY_EPOCHS),
                dropped=dropped,
                lengths={name: np.bincount(which).tolist() for name, which in bins.items()},
            )
        )
    fills = _fills(
        [deliveries[f.name].lengths for f in figures],
        [f.example_share for f in figures],
        sequence_length,
    )
    return Report(provider.name, split, dict(sequence_length), budget, figures, *fills)


def _drawn(name: str, planner: Planner, plan: Plan, budget: float | None) -> dict[str, float]:
    """The examples that each task gives before the budget is spent."""
    if budget is None and len(plan.phases) > 1:
        raise TaskcacheError(
            f"The shares of the Phases '{name}' depend on how long training is. Give a budget."
        )
    left = budget or 1.0
    drawn: dict[str, float] = collections.defaultdict(float)
    ends = [*(later.start for later in plan.phases[1:]), math.inf]
    for phase, end in zip(plan.phases, ends, strict=True):
        mean = planner.mean(phase.rates, rates.TOKENS, f"The report of '{name}'")
        examples = min(end - phase.start, max(left, 0) / mean)
        left -= examples * mean
        for task, rate in phase.rates.items():
            drawn[task] += rate * examples
    return drawn


def _cached(
    task: TaskDescription, split: str
) -> tuple[tuple[int | None, int | None, int | None], float | None, dict[str, int]]:
    try:
        cache = finding.require(task)
    except finding.NotCachedError:
        return (None, None, None), None, {}
    sizes = stats.sizes(task.output_features, cache.stats(split))
    dropped = cache.manifest.splits[split].funnel if isinstance(cache, Build) else {}
    return sizes, cache.unknown_share(split), dropped


def _fills(
    lengths: list[dict[str, np.ndarray]], shares: list[float], widths: Mapping[str, int]
) -> tuple[float, float]:
    """Packs and pads a sample of lengths, as a loader would."""
    drawn = []
    counts = np.diff(np.round(np.cumsum(shares) * _FILL_EXAMPLES), prepend=0).astype(int)
    for of_task, count in zip(lengths, counts, strict=True):
        some = next(iter(of_task.values()))
        picks = np.resize(randomness.permutation(len(some), "fill"), count)
        drawn.append(
            np.stack([of_task.get(name, np.ones_like(some))[picks] for name in widths], axis=1)
        )
    sample = np.minimum(np.concatenate(drawn), list(widths.values()))
    rows = float(sample.sum() / sum(widths.values()))
    return rows / len(arrangement.packed(sample, list(widths.values()))), rows / len(sample)
