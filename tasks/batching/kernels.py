"""The loops that NumPy cannot express.

Importing this imports Numba, so only a running loader does.
"""

import numpy as np

from tasks.core.compiling import compiled

# Where an example goes, where its two parts are among their features' ids, where `targets` begins
# within it, how many first tokens have no loss, and its task.
EXAMPLE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "place",
            "length",
            "segment",
            "first_start",
            "first_length",
            "last_start",
            "last_place",
            "unscored",
            "task",
        )
    ]
)
NO_LABEL = -100  # What PyTorch's cross entropy ignores.
_BLOCK = 16


@compiled
def first_fit(lengths: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """The row of each example: the first that has room for all its features."""
    count, features = lengths.shape
    free = np.empty((count, features), np.int64)
    # For each block of rows, at least the most that one of them has free.
    most_free = np.empty((count // _BLOCK + 1, features), np.int64)
    rows = np.empty(count, np.int64)
    used = 0
    for example in range(count):
        row = 0
        # The rows that had no room for the last example have none for one at least as long.
        if example and _fits(lengths, example - 1, lengths, example):
            row = rows[example - 1]
        while row < used and not _fits(lengths, example, free, row):
            row += 1
            if row % _BLOCK == 0:
                for feature in range(features):
                    most_free[row // _BLOCK - 1, feature] = free[row - _BLOCK : row, feature].max()
                while row + _BLOCK <= used and not _fits(
                    lengths, example, most_free, row // _BLOCK
                ):
                    row += _BLOCK
        if row == used:
            for feature in range(features):
                free[row, feature] = most_free[row // _BLOCK, feature] = capacity[feature]
            used += 1
        for feature in range(features):
            free[row, feature] -= lengths[example, feature]
        rows[example] = row
    return rows


@compiled
def _fits(lengths: np.ndarray, example: int, room: np.ndarray, row: int) -> bool:
    fits = True
    for feature in range(lengths.shape[1]):
        fits &= lengths[example, feature] <= room[row, feature]
    return fits


@compiled
def budget_cuts(lengths: np.ndarray, budget: int, most_padding: float) -> np.ndarray:
    """Where padded batches start, and the last ends.

    Each is as large as the budget and the share of padding allow.
    """
    count, features = lengths.shape
    cuts = [0]
    longest = np.zeros(features, np.int64)
    real = 0
    for example in range(count):
        width = own = 0
        for feature in range(features):
            width += max(longest[feature], lengths[example, feature])
            own += lengths[example, feature]
        size = (example - cuts[-1] + 1) * max(width, 1)
        if example > cuts[-1] and (size > budget or real + own < (1 - most_padding) * size):
            cuts.append(example)
            longest[:] = 0
            real = 0
        for feature in range(features):
            longest[feature] = max(longest[feature], lengths[example, feature])
        real += own
    cuts.append(count)
    return np.array(cuts)


@compiled
def lay_out(
    ids: tuple[np.ndarray, np.ndarray],
    mask: np.ndarray,
    examples: np.ndarray,
    origin: int,
    width: int,
    bos_id: int,
    packs: bool,
    planes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes one of a model's sequences for a batch.

    Args:
        ids: the two features that are joined in the sequence.
        mask: the loss mask of the second; empty if it has none.
        examples: an `EXAMPLE` for each.
        origin: the place at which the batch starts.
        width: the length of a row.
        bos_id: what the shifted tokens start with.
        packs: whether examples share rows.
        planes: the rows of `out` for the tokens, shifted tokens, loss weights, causal attention,
            segment ids, positions and tasks; -1 for those that are not wanted.
        out: a flat batch in each row.
    """
    tokens, shifted, weights, causal, segments, positions, tasks = planes
    out[:] = 0
    if tasks >= 0:
        out[tasks] = -1
    for example in examples:
        at, length, first_length = (
            example["place"] - origin,
            example["length"],
            example["first_length"],
        )
        _copy(ids[0][example["first_start"] :], first_length, out[tokens, at:])
        _copy(
            ids[1][example["last_start"] :], length - first_length, out[tokens, at + first_length :]
        )
        if weights >= 0:
            _count(1, 0, length - example["unscored"], out[weights, at + example["unscored"] :])
        if weights >= 0 and len(mask):
            count = length - example["last_place"]
            _copy(mask[example["last_start"] :], count, out[weights, at + length - count :])
        if causal >= 0:
            # As in seqio, one place past the prefix; without packing, even if that is padding.
            _count(1, 0, min(first_length + 1, length if packs else width), out[causal, at:])
        if segments >= 0:
            _count(example["segment"], 0, length, out[segments, at:])
            _count(0, 1, length, out[positions, at:])
        if tasks >= 0:
            _count(example["task"], 0, length, out[tasks, at:])
    size = out.shape[1]
    if shifted >= 0 and size:
        _copy(out[tokens], size - 1, out[shifted, 1:])
        out[shifted, ::width] = bos_id
        if packs:  # BOS also follows a row's last example.
            for example in examples:
                end = example["place"] - origin + example["length"]
                if end < size:
                    out[shifted, end] = bos_id


@compiled
def lay_out_causal(
    ids: tuple[np.ndarray, np.ndarray],
    mask: np.ndarray,
    examples: np.ndarray,
    origin: int,
    width: int,
    pad_id: int,
    packs: bool,
    out: np.ndarray,
) -> None:
    """Like `lay_out`. The rows of `out` are the ids, labels, positions, and perhaps tasks."""
    tokens, labels, positions = out[0], out[1], out[2]
    end = 0
    for example in examples:
        at, length = example["place"] - origin, example["length"]
        _pad(end, at, width, pad_id, packs, out)
        end, first_length = at + length, example["first_length"]
        _copy(ids[0][example["first_start"] :], first_length, tokens[at:])
        _copy(ids[1][example["last_start"] :], length - first_length, tokens[at + first_length :])
        _copy(tokens[at:], length, labels[at:])
        # The first token would be predicted from the document before.
        _count(NO_LABEL, 0, min(max(example["unscored"], 1), length), labels[at:])
        if len(mask):
            own, scored = mask[example["last_start"] :], labels[at + example["last_place"] : end]
            for index in range(len(scored)):
                scored[index] = scored[index] if own[index] else NO_LABEL
        _count(0, 1, length, positions[at:])
        if len(out) > 3:
            _count(example["task"], 0, length, out[3, at:])
    _pad(end, len(tokens), width, pad_id, packs, out)


@compiled
def _pad(start: int, stop: int, width: int, pad_id: int, packs: bool, out: np.ndarray) -> None:
    """Positions count up, since transformers takes each 0 for the start of a document."""
    while start < stop:
        count = min(width - start % width, stop - start)
        _count(pad_id, 0, count, out[0, start:])
        _count(NO_LABEL, 0, count, out[1, start:])
        _count(0 if packs else start % width, 1, count, out[2, start:])
        if len(out) > 3:
            _count(-1, 0, count, out[3, start:])
        start += count


@compiled
def _copy(source: np.ndarray, count: int, target: np.ndarray) -> None:
    for index in range(count):
        target[index] = source[index]


@compiled
def _count(first: int, step: int, count: int, target: np.ndarray) -> None:
    for index in range(count):
        target[index] = first + step * index
