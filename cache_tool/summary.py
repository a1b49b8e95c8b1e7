"""Prints what caches hold, and the shares of mixtures."""

from collections.abc import Iterable, Sequence

import seqio

from tasks import tables
from tasks.cache import stats
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError
from tasks.mixing import features, tree
from tasks.mixing.plan import Planner
from tasks.reading.pipeline import Request
from tasks.vocabularies import markers

_HEADER = ("task", "split", "examples", "tokens", "characters", "unknown", "bad rows", "status")
_MANY_UNKNOWN = 0.02


def show(caches: Sequence[tuple[seqio.Task, Cache | None, str]], mixtures: Sequence[seqio.Mixture]) -> None:
    """Prints a row for each split of each task, with its status, and then each mixture."""
    rows: list[tuple[str, ...]] = []
    remarks = []
    for task, cache, status in caches:
        if cache is None:
            rows.append((task.name, "", "", "", "", "", "", status))
        for split in cache.splits if cache else ():
            assert cache
            written = cache.manifest.splits[split] if cache.manifest else None
            unknown = cache.unknown_share(split)
            sizes = stats.sizes(task.output_features, cache.stats(split))
            skipped = tables.number(written.skipped_rows or None) if written else ""
            rows.append((task.name, split, *map(tables.number, sizes), tables.percent(unknown), skipped, status))
            if unknown and unknown >= _MANY_UNKNOWN:
                remarks.append(
                    f"warning: {unknown:.1%} of the tokens of '{task.name}' ({split}) are unknown to its vocabulary."
                    " The text that they stand for is lost."
                )
    print(tables.table(_HEADER, rows, left=(0, 1, 7)), *remarks, sep="\n")
    for line in vocabulary_lines(task for task, cache, _ in caches if cache):
        print(line)
    for mixture in mixtures:
        print(f"\n{_shares(mixture)}")


def vocabulary_lines(tasks: Iterable[seqio.Task]) -> list[str]:
    """A line for each vocabulary, with the BOS and EOS in use."""
    lines = (markers.describe(f.vocabulary) for task in tasks for f in task.output_features.values())
    return list(dict.fromkeys(filter(None, lines)))


def _shares(mixture: seqio.Mixture) -> str:
    try:
        planner = Planner(Request(split="train" if "train" in mixture.splits else min(mixture.splits)))
        if hasattr(mixture, "phases"):
            starts = ", ".join(f"'{member.name}' from {point:,.0f}" for point, member in mixture.phases())
            return f"Phases '{mixture.name}', by {mixture.unit}: {starts}"
        level = planner.resolve(mixture)
        shares = planner.shares(level)
        assert isinstance(level, tree.Level)
        drawn = [task for task in level.tasks() if task.name in shares]
        features.check(mixture.name, features.required_by(drawn))
    except TaskcacheError as error:
        return str(error) if str(error).startswith(("Mixture", "In mixture")) else f"Mixture '{mixture.name}': {error}"
    rows = [(name, tables.percent(share)) for name, share in sorted(shares.items())]
    return f"Mixture '{mixture.name}'\n" + tables.table(("task", f"share of {level.unit}"), rows)
