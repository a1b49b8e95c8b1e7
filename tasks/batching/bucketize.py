"""`max_token_bucketize`, after torchdata's function of that name."""

import heapq
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tasks.batching import datasets
from tasks.bridge import tf_data
from tasks.errors import TaskcacheError


def max_token_bucketize(
    examples: Iterable[Any],
    max_token_count: float,
    len_fn: Callable[[Any], float] | None = None,
    min_len: float | None = None,
    max_len: float | None = None,
    buffer_size: int = 1000,
    include_padding: bool = False,
) -> Any:
    """Batches of similar lengths under a budget, from an iterable or a tf.data dataset.

    Args:
        examples: any iterable, or a `tf.data.Dataset`.
        max_token_count: the budget of one batch.
        len_fn: an example's cost. By default its length; for a dict, the lengths of its sequences
            together.
        min_len: shorter examples are dropped.
        max_len: longer examples are dropped. Without it, one over the budget is an error.
        buffer_size: how many examples (not tokens) wait in a heap, of which the shortest goes
            first.
        include_padding: whether a batch costs its size times its longest example, and not their
            sum.
    """
    if not isinstance(max_token_count, numbers.Real) or not max_token_count > 0:
        raise TaskcacheError(
            f"max_token_count must be a number above 0, but is {max_token_count!r}."
        )
    if not isinstance(buffer_size, numbers.Integral) or buffer_size < 1:
        raise TaskcacheError(
            f"buffer_size must be a number of examples, 1 or more, but is {buffer_size!r}."
        )
    if len_fn is not None and not callable(len_fn):
        raise TaskcacheError(f"len_fn must be a function, but is {len_fn!r}.")
    low, high = min_len or 0, max_token_count if max_len is None else max_len
    if not 0 <= low <= high <= max_token_count:
        raise TaskcacheError(
            f"0 <= min_len <= max_len <= max_token_count must hold, but they are {low}, {high},"
            f" {max_token_count}."
        )

    def measured(items: Iterable[Any]) -> Iterator[tuple[float, int, Any]]:
        for number, example in enumerate(items):
            length = float((len_fn or _length)(example))
            if not length >= 0 or (length > high and max_len is None):
                raise TaskcacheError(
                    f"Example {number} has the length {length:g}, and the budget is"
                    f" {max_token_count}. Trim or split it, or give max_len to drop such examples."
                )
            if low <= length <= high:
                yield length, number, example

    def batches(items: Iterable[Any]) -> Iterator[list[Any]]:
        batch: list[Any] = []
        total = longest = 0.0
        for length, _, example in _shortest_first(measured(items), buffer_size):
            cost = (len(batch) + 1) * max(longest, length) if include_padding else total + length
            if cost > max_token_count:
                yield batch
                batch, total, longest = [], 0.0, 0.0
            batch.append(example)
            total, longest = total + length, max(longest, length)
        if batch:
            yield batch

    if not isinstance(examples, tf.data.Dataset):
        return batches(examples)
    dataset = tf_data.on_own_threads(examples)
    # A `len_fn` gets tensors. Arrays are several times quicker to measure and to stack.
    in_numpy = len_fn is None and all(
        isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)
    )
    return datasets.from_lists(
        lambda: batches(dataset.as_numpy_iterator() if in_numpy else dataset), dataset.element_spec
    )


def _shortest_first(items: Iterator[Any], size: int) -> Iterator[Any]:
    heap = sorted(itertools.islice(items, size))
    while heap:
        yield heapq.heappop(heap)
        for item in itertools.islice(items, 1):
            heapq.heappush(heap, item)


def _length(example: Any) -> int:
    if isinstance(example, Mapping):
        sequences = (value for value in example.values() if not isinstance(value, str | bytes))
        return sum(
            _length(v)
            for v in sequences
            if isinstance(v, list | tuple) or len(getattr(v, "shape", ()))
        )
    return example.shape[0] if isinstance(example, tf.RaggedTensor) else len(example)
