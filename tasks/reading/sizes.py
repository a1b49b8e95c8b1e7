"""Every size that decides an order. A saved state holds them, so a new default changes no run."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Tokens are those of `chunks.sizes`."""

    # A window in outline holds the task's share of the first. Any window holds the second.
    window_tokens: int = 16 << 20
    least_window_tokens: int = 512 << 10
    # It grows to hold `shuffle_buffer_size` examples, up to this many tokens for each.
    tokens_per_buffered_example: int = 64 << 10
    # Small epochs share a window, up to any of these.
    joined_examples: int = 2048
    joined_tokens: int = 64 << 10
    joined_epochs: int = 1024
    # A split that was cached unshuffled is cut into this many runs for each window, and each host.
    runs_per_window: int = 256
    runs_per_host: int = 256
    most_runs: int = 1 << 20

    # Of files without an index, by their size on disk: up to which they are kept in memory,
    # are shuffled whole, and are read by every host.
    kept_bytes: int = 16 << 10
    pooled_bytes: int = 256 << 20
    shared_bytes: int = 1 << 30
    pooled_tokens: int = 64 << 20  # Compressed files may hold more than their size.
    piece_bytes: int = 256 << 10
    open_pieces: int = 8
    examples_per_turn: int | None = 256  # From each open piece. None takes a chunk.

    # A loader's groups double from the first size, for a quick first batch, to the second.
    first_group_tokens: int = 128 << 10
    group_tokens: int = 8 << 20
    first_group_examples: int = 4096
    group_examples: int = 256 << 10
    # Long slots make them larger, up to a limit.
    first_group_slots: int = 32
    group_slots: int = 256
    most_group_tokens: int = 16 << 20
    # A dataset's mixture is drawn in rounds, of up to either of these.
    round_tokens: int = 512 << 10
    round_examples: int = 4096

    def window_examples(self, mean_tokens: float, buffer: int, share: float = 0) -> int:
        """For examples of this size, and a task with this share of its mixture."""
        buffered = buffer * min(mean_tokens, self.tokens_per_buffered_example)
        tokens = max(self.window_tokens * share, self.least_window_tokens, buffered)
        return max(1, round(tokens / mean_tokens))


DEFAULT = Sizes()
