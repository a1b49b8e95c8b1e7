"""A task as a tf.data dataset: its stream as far as that goes, and then the remaining steps."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import pyarrow as pa
import tensorflow as tf

from tasks.bridge import seqio_private, streams, tf_data, tf_private, tf_specs
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.preprocessors import objectives, python_steps
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.running import Steps
from tasks.reading import finding
from tasks.reading.route import Route
from tasks.reading.sizes import Sizes
from tasks.reading.stream import TaskStream, no_examples
from tasks.sources.base import FileSource
from tasks.staleness import definition

_IN_MEMORY_EXAMPLES = 10_000
# A step may need several small epochs to give its first example, as one that batches does.
_PROBE_EXAMPLES = 20_000
_PROBE_TOKENS = 16 << 10


class Readable(Protocol):
    """A task's or a mixture's stream."""

    def read(self) -> Chunk | None:
        """The next chunk, or None at the end."""

    def position(self) -> Any:
        """JSON from which a new stream goes on."""


@dataclasses.dataclass(frozen=True)
class _WithSizes:
    stream: Readable
    sizes: Sizes

    def read(self) -> Chunk | None:
        return self.stream.read()

    def state(self) -> dict[str, Any]:
        return {"sizes": vars(self.sizes), "position": self.stream.position()}


def from_stream(
    open_stream: Callable[[int, Sizes, Any], Readable],
    schema: pa.Schema,
    seed: int | None,
    sizes: Sizes,
    reseeds: bool,
) -> tf.data.Dataset:
    """`streams.to_dataset` for `open_stream(seed, sizes, position)`. Checkpoints keep the sizes."""

    def open_with_sizes(pass_seed: int, state: dict[str, Any] | None) -> _WithSizes:
        saved = Sizes(**state["sizes"]) if state else sizes
        return _WithSizes(open_stream(pass_seed, saved, state and state["position"]), saved)

    return streams.to_dataset(open_with_sizes, schema, seed, reseeds)


def of_route(route: Route, seed: int | None, sizes: Sizes, leave: int = 0) -> tf.data.Dataset:
    """The examples as they are before the last `leave` steps."""
    task, request = route.task, route.request
    # A loader has put its own seeds in force.
    with contextlib.nullcontext() if request.is_replayed else tf_private.own_seeds():
        if route.asks_task:
            return task.original.get_dataset(
                request.sequence_length,
                split=request.split,
                use_cached=request.use_cached,
                shuffle=request.shuffle,
                seed=seed,
                shard_info=request.shard_info,
                num_epochs=request.num_epochs,
                trim_output_features=request.trim,
            )
        dataset, steps = _start(route, seed, sizes)
        may_filter = any(map(step_kinds.may_filter, steps.steps))
        own_seed = _seed_for(seed, task.name, request.host.index)
        dataset = steps[: len(steps) - leave].on_dataset(dataset, own_seed)
        if route.shuffles and route.buffer and (route.input_schema is None or may_filter):
            dataset = dataset.shuffle(route.buffer, seed=own_seed)
    if request.num_epochs is None and may_filter:
        _check_not_emptied(route, seed, sizes)
    if request.num_epochs is None and route.input_schema is None:
        dataset = tf_data.ending_in_error(dataset, str(no_examples(task.name)))
    return dataset


def _seed_for(seed: int | None, *labels: randomness.Label) -> int | None:
    return None if seed is None else randomness.seed_of(seed, *labels) >> 8


def _start(route: Route, seed: int | None, sizes: Sizes) -> tuple[tf.data.Dataset, Steps]:
    """All epochs, as far as they get without foreign steps, and the steps that remain."""
    if route.input_schema is None:
        return _source_epochs(route, seed), route.bound(route.after)
    steps = route.steps
    count, schema = steps.known_prefix(route.input_schema)
    # In tf.data nothing is carried between batches, and no example's origin is known.
    ends = [n + 1 for n, step in enumerate(steps.steps) if _belongs_in_stream(step)]
    if (end := max(ends, default=0)) > count and steps[:end].per_example:
        count, schema = end, _schema_after(route, steps[:end], steps[count:end], schema)

    def open_stream(pass_seed: int, sizes: Sizes, position: Any) -> TaskStream:
        windows = route.windows(pass_seed, sizes)
        stream = TaskStream(route.task.name, windows, steps[:count], route.window_request, position)
        stream.notice_appended()
        return stream

    return from_stream(open_stream, schema, seed, sizes, route.request.shuffle), steps[count:]


def _belongs_in_stream(step: step_kinds.Preprocessor) -> bool:
    return objectives.joins_documents(step) or step_kinds.has_trait(
        step, step_kinds.Trait.RUNS_PYTHON
    )


def _schema_after(route: Route, steps: Steps, last: Steps, before_last: pa.Schema) -> pa.Schema:
    """The `last` of the steps cannot run on an empty chunk."""
    if not any(map(python_steps.is_map, last.steps)):
        traced = last.on_dataset(tf_data.from_chunk(chunks.empty(before_last)), 0)
        return tf_specs.schema_of(dict(sorted(traced.element_spec.items())))
    in_order = _once_in_order(route)
    with definition.leaving_no_state(route.task, route.uses_cache):
        windows = in_order.windows(0, Sizes(least_window_tokens=_PROBE_TOKENS))
        stream = TaskStream(route.task.name, windows, steps, in_order.request, None)
        if (first := stream.read()) is None:
            raise no_examples(route.task.name)
    return first.schema


def _once_in_order(route: Route) -> Route:
    """On the same build, though a newer one may have come."""
    once = dataclasses.replace(
        route.request, num_epochs=1, shard_info=None, shuffle=False, try_in_mem_cache=False
    )
    with finding.Choices(made={route.task: route.cache} if route.cache else {}).in_force():
        return Route(route.task, once, from_task=True)


def _source_epochs(route: Route, seed: int | None) -> tf.data.Dataset:
    request, host, before = route.request, route.request.host, route.bound(route.before)
    source = route.task.source if route.shuffles else seqio_private.in_file_order(route.task.source)
    size = source.num_input_examples(request.split)
    any_way = source.supports_arbitrary_sharding and not isinstance(source, FileSource)
    any_way = any_way and (size is None or size >= host.count)
    by_source = host.count == 1 or any_way or len(source.list_shards(request.split)) >= host.count
    if not by_source:
        # Hosts take turns at the examples, so all must see them in one order, whatever their seeds.
        seed = 0
    dataset = source.get_dataset(
        split=request.split,
        shuffle=route.shuffles and by_source,
        seed=seed if seqio_private.takes_seed(source) else None,
        shard_info=request.shard_info if by_source else None,
    )
    if request.try_in_mem_cache and size and size < _IN_MEMORY_EXAMPLES:
        dataset = dataset.cache()
    if by_source:
        return before.on_dataset(dataset, _seed_for(seed, host.index)).repeat(request.num_epochs)
    if any(map(step_kinds.may_filter, before.steps)):
        epochs = before.on_dataset(dataset, 0).repeat(request.num_epochs)
        return epochs.shard(host.count, host.index)
    own = dataset.repeat(request.num_epochs).shard(host.count, host.index)
    return before.on_dataset(own, host.index << 16)


def _check_not_emptied(route: Route, seed: int | None, sizes: Sizes) -> None:
    """A filter that passes nothing would wait for ever on endless epochs, so try it on a few."""
    with definition.leaving_no_state(route.task, route.uses_cache):
        epoch, steps = _start(_once_in_order(route), seed, sizes)
        probe = steps.on_dataset(epoch.concatenate(epoch.repeat().take(_PROBE_EXAMPLES)), 0)
        if not any(True for _ in probe.take(1)):
            raise no_examples(route.task.name)
