"""What a reader asks of a task, and which host it is."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import seqio

from tasks.errors import TaskcacheError


@dataclasses.dataclass(frozen=True)
class Host:
    """One of the processes that divide a split or a stream."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise TaskcacheError(
                f"shard_info needs 0 <= index < num_shards, but has {self.index} of {self.count}."
            )

    def turn(self, epoch: int) -> int:
        """Which part is this host's. Parts rotate, so that no host always has an empty one."""
        return (self.index + epoch) % self.count


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `get_dataset`, the seed apart."""

    sequence_length: Mapping[str, Any] | None = None
    split: str = "train"
    use_cached: bool = False
    shuffle: bool = True
    shard_info: seqio.ShardInfo | None = None
    num_epochs: int | None = 1
    trim: bool = True
    shuffle_buffer_size: int | None = None
    try_in_mem_cache: bool = True
    keep: Collection[str] | None = None  # The features that the caller will use; None for all.
    # Asks for trimmed tokens, and takes spans in place of tokens where it can.
    for_groups: bool = False
    readers: int = 1  # How many hosts plan this same stream, and each fetch a part of it.
    is_replayed: bool = False  # Whether a dataset must give the same again, in any process.
    is_preview: bool = False  # Reads the source even of a task that requires its cache.
    stops_at_tokenizer: bool = False
    added_bos: tuple[str, int] | None = None  # The feature that a converter starts with this id.
    is_causal: bool = False  # For `CausalLM`: with the tokenizer's BOS, and no EOS after a prompt.

    def __post_init__(self) -> None:
        if self.num_epochs == -1:  # As `Dataset.repeat` takes it.
            object.__setattr__(self, "num_epochs", None)
        if self.num_epochs is not None and self.num_epochs < 0:
            raise TaskcacheError(f"num_epochs must be None or a count, but is {self.num_epochs}.")
        for name, length in (self.sequence_length or {}).items():
            if isinstance(length, int | float) and (length < 1 or not isinstance(length, int)):
                raise TaskcacheError(
                    f"The length of '{name}' must be a whole number, 1 or more, but is {length}."
                )

    @property
    def host(self) -> Host:
        """The caller's place among the hosts that each read a part of every task."""
        return host_of(self.shard_info)

    def has_epoch(self, epoch: int) -> bool:
        """Whether the stream goes on as far as this epoch, counted from 0."""
        return self.num_epochs is None or epoch < self.num_epochs


def host_of(shard_info: seqio.ShardInfo | None) -> Host:
    """The host that a caller's argument names."""
    return Host(int(shard_info.index), int(shard_info.num_shards)) if shard_info else Host()
