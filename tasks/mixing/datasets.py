"""A mixture as a tf.data dataset."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import tf_data, tf_private, tf_specs
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.mixing import features, schedule
from tasks.mixing.mix import Mix
from tasks.mixing.schedule import Schedule
from tasks.mixing.stream import MixedStream, MixPosition
from tasks.reading import sizes as all_sizes
from tasks.reading.datasets import from_stream
from tasks.reading.pipeline import Pipeline
from tasks.reading.sizes import Sizes

_Spec = dict[str, tf.TypeSpec]


def mixed(
    mix: Mix, seed: int | None, sample_fn: seqio.SampleFn | None, sizes: Sizes | None = None
) -> tf.data.Dataset:
    """The mixture's stream; or the tasks' own datasets mixed in tf.data, where they need it.

    A checkpoint of those holds the state of foreign steps, which a stream would have to replay.
    """
    sizes, pipelines = sizes or all_sizes.DEFAULT, list(mix.pipelines.values())
    in_tf_data = bool(sample_fn) or any(pipeline.route.schema is None for pipeline in pipelines)
    datasets = [_of_task(mix, pipeline, seed, sizes) for pipeline in pipelines if in_tf_data]
    specs = [each.element_spec for each in datasets] or [_known_spec(mix, p) for p in pipelines]
    spec = _common_spec(mix, specs)
    if sample_fn is None and mix.request.num_epochs is not None and not mix.stop_on_empty:
        # tf.data would go on drawing the tasks that have ended, for long if others have tiny rates.
        in_tf_data = not all(map(tf_specs.is_chunkable, spec.values()))
    if in_tf_data:
        return _combined(mix, datasets, seed, sample_fn, sizes).prefetch(tf.data.AUTOTUNE)

    def open_stream(pass_seed: int, sizes: Sizes, position: Any) -> MixedStream:
        return mix.stream(pass_seed, sizes, MixPosition(**position or {}))

    return from_stream(open_stream, tf_specs.schema_of(spec), seed, sizes, mix.request.shuffle)


def _combined(
    mix: Mix,
    datasets: list[tf.data.Dataset],
    seed: int | None,
    sample_fn: seqio.SampleFn | None,
    sizes: Sizes,
) -> tf.data.Dataset:
    names, request = list(mix.pipelines), mix.request
    if sample_fn is not None:
        seed = 42 if seed is None and not request.shuffle else seed  # As in seqio.
        with contextlib.nullcontext() if request.is_replayed else tf_private.own_seeds():
            return sample_fn(datasets, [mix.plan.phases[0].rates[name] for name in names], seed)

    def open_draws(pass_seed: int, sizes: Sizes, position: Any) -> _Draws:
        hosts, own_seed = request.host.count, mix.schedule_seed(pass_seed)
        planned = Schedule(mix.plan.phases, hosts, own_seed, *position or ())
        return _Draws(planned, names, sizes.round_examples)

    draws = from_stream(open_draws, pa.schema({"task": pa.int64()}), seed, sizes, request.shuffle)
    choices = tf_private.map_inline(draws, lambda draw: draw["task"])
    return tf.data.Dataset.choose_from_datasets(datasets, choices, mix.stop_on_empty)


@dataclasses.dataclass(frozen=True)
class _Draws:
    """A schedule as a stream of the numbers of tasks."""

    schedule: Schedule
    names: Sequence[str]
    examples: int

    def read(self) -> Chunk | None:
        if (phase := self.schedule.phase(())) is None:
            return None
        rates, end = phase
        wanted = int(min(self.examples, end - self.schedule.clock))
        self.schedule.clock += wanted
        drawn = self.schedule.draw(rates, wanted)
        counts = np.array([drawn.get(name, 0) for name in self.names])
        times = schedule.times(counts, counts, self.schedule.seed, self.schedule.clock)
        tasks = np.repeat(np.arange(len(counts)), counts)
        return pa.record_batch({"task": tasks[np.argsort(times, kind="stable")]})

    def position(self) -> list[Any]:
        return [self.schedule.clock, self.schedule.credits]


def _of_task(mix: Mix, pipeline: Pipeline, seed: int | None, sizes: Sizes) -> tf.data.Dataset:
    conform = functools.partial(
        features.conform_example,
        own=pipeline.features,
        features=mix.features,
        keep=mix.request.keep,
    )
    return pipeline.dataset(seed, sizes).map(
        tf_data.without_autograph(lambda example: conform(example)),
        num_parallel_calls=tf_data.CALLS_IN_FLIGHT,
    )


def _known_spec(mix: Mix, pipeline: Pipeline) -> _Spec:
    schema = pipeline.route.schema
    pipeline.validate(tf_specs.spec_of(schema))
    return tf_specs.spec_of(mix.conform(pipeline, chunks.empty(schema)).schema)


def _common_spec(mix: Mix, specs: list[_Spec]) -> _Spec:
    common, first = specs[0], next(iter(mix.pipelines))
    for task, spec in zip(mix.pipelines, specs, strict=True):
        if spec == common:
            continue
        merged = {
            name: part.most_specific_common_supertype([spec[name]])
            for name, part in common.items()
            if name in spec
        }
        if not merged.keys() == spec.keys() == common.keys() or None in merged.values():
            raise TaskcacheError(
                f"In mixture '{mix.name}', '{task}' gives {spec}, and '{first}' {specs[0]}."
            )
        common = merged
    return dict(sorted(common.items()))
