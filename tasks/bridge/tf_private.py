"""Every use of TensorFlow's private names.

pyproject.toml holds the versions that these are true of.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, map_op
from tensorflow.python.framework import random_seed

_MOST_SEED = 2**31 - 1


def map_inline(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """`Dataset.map` for a few cheap ops, run on the caller's thread.

    Waking another costs several times as much.
    """
    plain = tf.autograph.experimental.do_not_convert(function)
    return map_op._MapDataset(
        dataset, plain, force_synchronous=True, use_inter_op_parallelism=False
    )


def input_of(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset that one transformation made this one of."""
    (before,) = dataset._inputs()
    return before


def operations_behind_results(dataset: tf.data.Dataset) -> Iterator[bytes]:
    """The serialized operations that the results of a pipeline's traced functions depend on."""
    waiting, seen = [dataset], set()
    while waiting:
        dataset = waiting.pop()
        if id(dataset) not in seen:
            seen.add(id(dataset))
            waiting += dataset._inputs()
            for wrapper in dataset._functions():
                yield from _needed_operations(wrapper.function.graph)


def _needed_operations(graph: tf.Graph) -> Iterator[bytes]:
    waiting, seen = [result.op for result in graph.outputs], set()
    while waiting:
        operation = waiting.pop()
        if operation not in seen:
            seen.add(operation)
            waiting += (tensor.op for tensor in operation.inputs)
            definition = operation.node_def
            yield definition.SerializeToString()
            # The branches of a condition, a loop's body, or a `tf.function`.
            for attribute in definition.attr.values():
                names = [function.name for function in [attribute.func, *attribute.list.func]]
                for called in filter(None, names):
                    function = graph._get_function(called)
                    if function is not None and function.graph is not None:
                        yield from _needed_operations(function.graph)


class WithCallsInFlight(dataset_ops.UnaryUnchangedStructureDataset):
    """The same dataset, whose `map` takes a fixed number of calls in place of `AUTOTUNE`."""

    def __init__(self, dataset: tf.data.Dataset, calls: int) -> None:
        super().__init__(dataset, dataset._variant_tensor)
        self._calls = calls

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        calls = self._calls if num_parallel_calls == tf.data.AUTOTUNE else num_parallel_calls
        return self._input_dataset.map(map_func, calls, *args, **kwargs)


@dataclasses.dataclass
class _Seeds:
    graph_seed: int
    for_unseeded_ops: int | None
    counter: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    noise: list[object] = dataclasses.field(default_factory=list)


_seeds: contextvars.ContextVar[_Seeds | None] = contextvars.ContextVar("seeds", default=None)
_stock_get_seed = random_seed.get_seed


@contextlib.contextmanager
def own_seeds(
    graph_seed: int = random_seed.DEFAULT_GRAPH_SEED, for_unseeded_ops: int | None = None
) -> Iterator[list[object]]:
    """Within this, `tf.random.set_seed` has no effect on the random ops that this thread makes.

    Setting that seed and putting it back would restart the user's own random numbers.

    Args:
        graph_seed: takes its place. By default, an op is seeded as if it had never been called.
        for_unseeded_ops: seeds the ops that have no seed. None leaves them to TensorFlow.

    Yields:
        A list that gets an item for each op that will draw the same in each new iterator.
    """
    random_seed.get_seed = _get_seed
    token = _seeds.set(seeds := _Seeds(graph_seed, for_unseeded_ops))
    try:
        yield seeds.noise
    finally:
        _seeds.reset(token)


def _get_seed(op_seed: Any) -> tuple[Any, Any]:
    seeds, is_eager = _seeds.get(), tf.executing_eagerly()
    if seeds is None or not _is_traced_anew(tf.compat.v1.get_default_graph()):
        return _stock_get_seed(op_seed)
    if op_seed is None:
        if seeds.for_unseeded_ops is None:
            return _stock_get_seed(None)
        # A source may take its splits from one shuffled dataset, which must be the same for each.
        op_seed = next(seeds.counter) + (0 if is_eager else seeds.for_unseeded_ops)
    if not is_eager:
        seeds.noise.append(op_seed)
    return seeds.graph_seed % _MOST_SEED or 1, op_seed % _MOST_SEED


def _is_traced_anew(graph: tf.Graph) -> bool:
    """False within a `tf.function`, whose graph would keep the seed of its first call."""
    if not graph.building_function:
        return True
    is_part = graph.is_control_flow_graph or graph.name.startswith("Dataset_")
    return is_part and _is_traced_anew(graph.outer_graph)
