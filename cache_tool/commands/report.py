"""Shows what a mixture will deliver."""

import json
import pathlib

from absl import flags

import tasks
from cache_tool import lengths, selection
from cache_tool.setup import Setup
from tasks.core.splits import default_split
from tasks.errors import TaskcacheError


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Needs `--tasks` to come to one mixture, or one task."""
    chosen = selection.select(values.tasks, [])
    candidates = chosen.mixtures or chosen.tasks
    if len(candidates) > 1 or values.excluded_tasks:
        names = ", ".join(candidate.name for candidate in candidates[:10])
        raise TaskcacheError(
            f"A report is of one whole mixture or task. Give --tasks one of: {names}."
        )
    provider = candidates[0].original
    if not values.sequence_length:
        raise TaskcacheError("A report needs --sequence_length, as 512 or inputs=512,targets=128.")
    features = [name for name, feature in provider.output_features.items() if feature.rank == 1]
    split = values.split or default_split(provider.splits)
    report = tasks.report(
        provider, lengths.parse(values.sequence_length, features), values.budget, split
    )
    if values.html:
        try:
            pathlib.Path(values.html).write_text(report.to_html(), encoding="utf-8")
        except OSError as error:
            raise TaskcacheError(f"Cannot write the page: {error}") from None
    print(json.dumps(report.to_json(), indent=2) if values.json else report)
