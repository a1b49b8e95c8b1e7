"""Prints what caches hold, and the shares of mixtures."""

from collections.abc import Iterable, Sequence

from tasks.bridge.descriptions import (
    MixtureDescription,
    TaskDescription,
)
from tasks.cache import stats
from tasks.cache.folder import Cache
from tasks.core.splits import default_split
from tasks.errors import TaskcacheError
from tasks.mixing import features, tree
from tasks.mixing.plan import Planner
from tasks.reading.pipeline import Request
from tasks.reporting import terminal
from tasks.vocabularies import markers

_HEADER = ("task", "split", "examples", "tokens", "characters", "unknown", "bad rows", "status")
_MANY_UNKNOWN = 0.02


def show(
    caches: Sequence[tuple[TaskDescription, Cache | None, str]],
    mixtures: Sequence[MixtureDescription],
) -> None:
    """Prints a row for each split of each task, with its status, and then each mixture."""
    rows: list[tuple[str, ...]] = []
    remarks = []
    for task, cache, status in caches:
        if cache is None:
            rows.append((task.name, "", "", "", "", "", "", status))
            continue
        for split in cache.splits:
            written = cache.manifest.splits[split] if cache.manifest else None
            unknown = cache.unknown_share(split)
            sizes = stats.sizes(task.output_features, cache.stats(split))
            skipped = terminal.number(written.skipped_rows or None) if written else ""
            rows.append(
                (
                    task.name,
                    split,
                    *map(terminal.number, sizes),
                    terminal.percent(unknown),
                    skipped,
                    status,
                )
            )
            if unknown and unknown >= _MANY_UNKNOWN:
                remarks.append(
                    f"warning: {unknown:.1%} of the tokens of '{task.name}' ({split}) are unknown"
                    " to its vocabulary. The text that they stand for is lost."
                )
    print(terminal.table(_HEADER, rows, left=(0, 1, 7)), *remarks, sep="\n")
    for line in vocabulary_lines(task for task, cache, _ in caches if cache):
        print(line)
    for mixture in mixtures:
        print(f"\n{_shares(mixture)}")


def vocabulary_lines(tasks: Iterable[TaskDescription]) -> list[str]:
    """A line for each vocabulary, with the BOS and EOS in use."""
    lines = (
        markers.describe(f.vocabulary) for task in tasks for f in task.output_features.values()
    )
    return list(dict.fromkeys(filter(None, lines)))


def _shares(mixture: MixtureDescription) -> str:
    if mixture.phases:
        starts = ", ".join(f"'{member.name}' from {point:,.0f}" for point, member in mixture.phases)
        return f"Phases '{mixture.name}', by {mixture.unit}: {starts}"
    try:
        content = _table_of_shares(mixture)
    except TaskcacheError as error:
        content = str(error)
    return f"Mixture '{mixture.name}'\n{content}"


def _table_of_shares(mixture: MixtureDescription) -> str:
    planner = Planner(Request(split=default_split(mixture.original.splits)))
    level = planner.resolve(mixture)
    assert isinstance(level, tree.Level)
    shares = planner.shares(level)
    drawn = [task for task in level.tasks() if task.name in shares]
    features.check(mixture.name, features.required_by(drawn))
    rows = [(name, terminal.percent(share)) for name, share in sorted(shares.items())]
    return terminal.table(("task", f"share of {level.unit}"), rows)
