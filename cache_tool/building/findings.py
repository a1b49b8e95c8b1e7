"""What pass one learns of some examples, besides their records."""

import collections
import dataclasses
from typing import Any, Self

from cache_tool.building.observing import Observations
from tasks.cache import stats
from tasks.errors import TaskcacheError
from tasks.preprocessors.running import Dropped
from tasks.sources.bad_rows import RowCounts


@dataclasses.dataclass
class Findings:
    """Adding findings gives those of the whole."""

    tally: stats.Tally = dataclasses.field(default_factory=stats.Tally)
    features: dict[str, Any] | None = None
    rows: RowCounts = dataclasses.field(default_factory=RowCounts)
    # By the number of each piece that is a range of bytes, as text for JSON's sake.
    lines_in_pieces: dict[str, int] = dataclasses.field(default_factory=dict)
    observed: Observations = dataclasses.field(default_factory=list)
    dropped: Dropped = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Findings") -> None:
        """Takes in the findings of more examples."""
        if self.features and other.features:
            _check_same_features(self.features, other.features)
        self.features = self.features or other.features
        self.tally.add(other.tally)
        self.rows.add(other.rows)
        self.lines_in_pieces |= other.lines_in_pieces
        self.observed += other.observed
        self.dropped.update(other.dropped)

    def to_json(self) -> dict[str, Any]:
        """The findings as JSON."""
        dropped = sorted([*step, count] for step, count in self.dropped.items())
        return {
            **vars(self),
            "tally": self.tally.to_json(),
            "rows": vars(self.rows),
            "dropped": dropped,
        }

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        """The reverse of `to_json`."""
        good, skipped = (collections.Counter(value["rows"][key]) for key in ("good", "skipped"))
        return cls(
            stats.Tally.from_json(value["tally"]),
            value["features"],
            RowCounts(good, skipped, value["rows"]["causes"]),
            value["lines_in_pieces"],
            list(map(tuple, value["observed"])),
            dropped_from_json(value["dropped"]),
        )


def dropped_from_json(listed: list[list[Any]]) -> Dropped:
    """From each step's place, name and count."""
    return collections.Counter({(place, name): count for place, name, count in listed})


def _check_same_features(first: dict[str, Any], second: dict[str, Any]) -> None:
    for name in first.keys() | second.keys():
        if first.get(name) != second.get(name):
            raise TaskcacheError(
                f"Feature '{name}' is {first.get(name)} in some examples and {second.get(name)} in"
                " others. It must have one type, and only its first dimension may vary: pad it, or"
                " make it a tf.RaggedTensor."
            )
