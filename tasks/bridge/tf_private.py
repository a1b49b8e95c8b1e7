"""Every use of TensorFlow's private names.

pyproject.toml holds the versions that these are true of.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops, map_op
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.ops import gen_dataset_ops

from tasks.bridge import carried_errors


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
    """The same dataset, for seqio's steps:
    its `map` takes a fixed number of calls in place of `AUTOTUNE`.
    """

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


@contextlib.contextmanager
def reseeding(seed: int) -> Iterator[list[str]]:
    """Mixes `seed` into the random ops with fixed seeds that this thread traces,
    and lists their names.

    After `tf.random.set_seed`, such an op starts over with the same numbers in each new iterator.
    """
    names: list[str] = []

    def reseed(
        kind: str, inputs: Any, attrs: Any, outputs: Sequence[Any], op_name: str, graph: Any = None
    ) -> None:
        if graph is not None and outputs and "seed2" in attrs[::2] and _is_traced_anew(graph):
            op = outputs[0].op
            if op.get_attr("seed") or op.get_attr("seed2"):
                op._set_attr("seed", tf.compat.v1.AttrValue(i=op.get_attr("seed") ^ seed))
                names.append(op_name)

    op_callbacks.add_op_callback(reseed)
    try:
        yield names
    finally:
        op_callbacks.remove_op_callback(reseed)


def _is_traced_anew(graph: tf.Graph) -> bool:
    """False within a `tf.function`, whose graph would keep the seed of
    whichever call came first.
    """
    if not graph.building_function:
        return True
    is_part = graph.is_control_flow_graph or graph.name.startswith("Dataset_")
    return is_part and _is_traced_anew(graph.outer_graph)


def quick_in_python(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same dataset. If it holds dicts of dense tensors,
    a Python loop over it takes a third of the time.

    TensorFlow's iterators walk the element's structure for each element, which costs more than
    making it.
    """
    spec = dataset.element_spec
    if type(spec) is dict and all(type(part) is tf.TensorSpec for part in spec.values()):
        return _DictDataset(dataset, dataset._variant_tensor)
    return dataset


class _DictDataset(dataset_ops.UnaryUnchangedStructureDataset):
    def __iter__(self) -> iterator_ops.OwnedIterator:
        if not tf.executing_eagerly():
            return super().__iter__()
        with ops.colocate_with(self._variant_tensor):
            return _DictIterator(self)

    def as_numpy_iterator(self) -> dataset_ops.NumpyIterator:
        return _NumpyIterator(self) if tf.executing_eagerly() else super().as_numpy_iterator()


class _DictIterator(iterator_ops.OwnedIterator):
    def __init__(self, dataset: _DictDataset) -> None:
        super().__init__(dataset)
        spec = dataset.element_spec
        self._places = [(name, sorted(spec).index(name)) for name in spec]
        self._types = [kind.as_datatype_enum for kind in self._flat_output_types]
        self._shapes = [
            None if shape.rank is None else shape.as_list() for shape in self._flat_output_shapes
        ]

    def _next_internal(self) -> Any:
        if not tf.executing_eagerly() or context.is_async():
            return super()._next_internal()
        try:
            tensors = gen_dataset_ops.iterator_get_next(
                self._iterator_resource, self._types, self._shapes
            )
        except tf.errors.InvalidArgumentError as wrapped:
            if error := carried_errors.original(wrapped):
                raise carried_errors.DatasetError(error) from None
            raise
        return {name: tensors[place] for name, place in self._places}


class _NumpyIterator(dataset_ops.NumpyIterator):
    def __next__(self) -> dict[str, Any]:
        example = {name: tensor._numpy() for name, tensor in next(self._iterator).items()}
        for value in example.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False  # It shares the tensor's memory.
        return example
