"""The figures of a report, and their form as text."""

import dataclasses
from typing import Any

from tasks.reporting import terminal

# Muennighoff et al. 2023 (arXiv:2305.16264) find up to four epochs almost as good as new data.
MANY_EPOCHS = 4


@dataclasses.dataclass(frozen=True)
class TaskFigures:
    """One task. A figure that cannot be known is None."""

    name: str
    examples: int | None  # These three as cached.
    tokens: int | None
    characters: int | None
    example_share: float  # These three as delivered.
    token_share: float
    character_share: float | None
    epochs: float | None
    trimmed_share: float  # Of the task's tokens.
    trimmed_tokens: float | None  # Over the whole budget.
    # Of its conversations, those that lose their last turns, and those left with no answer.
    shortened_share: float | None
    dropped_share: float | None
    unknown_share: float | None
    repeated: bool
    dropped: dict[str, int]  # By step before the cache that may filter, the examples.
    lengths: dict[str, list[int]]  # By feature, a histogram with a bin for each power of two.


@dataclasses.dataclass(frozen=True)
class Figures:
    """A whole mixture. `str` gives a table, and `to_json` the same for scripts."""

    name: str
    split: str
    sequence_length: dict[str, int]
    budget: float | None
    tasks: list[TaskFigures]
    packed_fill: float
    padded_fill: float

    def to_json(self) -> dict[str, Any]:
        """Plain dicts, lists and numbers."""
        return dataclasses.asdict(self)

    @property
    def heading(self) -> str:
        """What the figures are for."""
        lengths = ", ".join(f"{name} {length:,}" for name, length in self.sequence_length.items())
        return f"Split '{self.split}', lengths {lengths}" + (
            f", {self.budget:,.0f} tokens" if self.budget else ""
        )

    @property
    def fill(self) -> str:
        """A sentence on how full rows will be."""
        return (
            f"Rows will be {self.packed_fill:.1%} full if a Loader packs them, and"
            f" {self.padded_fill:.1%} if not."
        )

    @property
    def funnels(self) -> list[str]:
        """A table for each task with a step that may filter, and a line for each of chats."""
        filtered = (task for task in self.tasks if task.dropped)
        tables = [terminal.funnel(f"'{t.name}'", t.dropped, t.examples or 0) for t in filtered]
        return tables + [
            f"At this length, {task.shortened_share:.2%} of the conversations of '{task.name}' are"
            f" shortened, and {task.dropped_share:.2%} are dropped."
            for task in self.tasks
            if task.shortened_share is not None
        ]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the cells."""
        header = (
            "task,examples,tokens,characters,% examples,% tokens,%"
            " characters,epochs,trimmed,unknown,note"
        )
        return header.split(","), [
            [
                task.name,
                *map(terminal.number, (task.examples, task.tokens, task.characters)),
                *map(
                    terminal.percent, (task.example_share, task.token_share, task.character_share)
                ),
                "" if task.epochs is None else f"{task.epochs:,.2f}",
                *map(terminal.percent, (task.trimmed_share, task.unknown_share)),
                f"repeated over {MANY_EPOCHS} times" if task.repeated else "",
            ]
            for task in self.tasks
        ]

    def __str__(self) -> str:
        table = terminal.table(*self.table(), left=(0, 10))
        return "\n\n".join([f"{self.name}\n{self.heading}", table, *self.funnels, self.fill])
