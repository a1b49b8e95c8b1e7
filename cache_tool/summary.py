"""Prints what caches hold, and the shares of mixtures."""

from collections.abc import Iterable, Sequence

from cache_tool.building import replaced
from cache_tool.building.deciding import Decision
from tasks.bridge.descriptions import MixtureDescription, TaskDescription
from tasks.cache import stats
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core.splits import default_split
from tasks.errors import TaskcacheError
from tasks.mixing import features, tree
from tasks.mixing.plan import Planner
from tasks.reading.request import Request
from tasks.reading.shelf import Shelf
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
            written = cache.manifest.splits[split] if isinstance(cache, Build) else None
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
            if written and written.funnel:
                label = f"'{task.name}' ({split})"
                remarks.append(terminal.funnel(label, written.funnel, written.examples))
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


def show_replaced(decisions: Sequence[Decision], root: str) -> None:
    """Prints how much disk the earlier builds of these tasks hold, if any."""
    count = size = 0
    for decision in decisions:
        if isinstance(decision.cache, Build) and decision.cache.root == root:
            shelf = Shelf(root, decision.task.name)
            builds = replaced.builds(shelf, decision.inspection.here.project, decision.cache)
            count += len(builds)
            size += replaced.bytes_held(shelf, builds)
    if size:
        builds_hold = "1 replaced build holds" if count == 1 else f"{count:,} replaced builds hold"
        print(
            f"\n{builds_hold} {size_text(size)}. To free it, add `clean --delete` to this command."
        )


def size_text(size: int) -> str:
    """Bytes, as "1.5 GB"."""
    for unit, power in (("TB", 12), ("GB", 9), ("MB", 6), ("kB", 3)):
        if size >= 10**power:
            return f"{size / 10**power:.1f} {unit}"
    return f"{size} bytes"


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
