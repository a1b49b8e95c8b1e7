"""Reads the tasks of a plan, and mixes them by its schedule."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import tf_data, tf_specs
from tasks.bridge.tf_private import map_inline
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.mixing import features
from tasks.mixing.plan import Plan
from tasks.mixing.schedule import Schedule
from tasks.preprocessors import tokens
from tasks.reading import finding
from tasks.reading.pipeline import Pipeline, Request
from tasks.reading.streams import no_examples
from tasks.vocabularies import markers

# With `Request.count_trimmed`, chunks have this column: each example's task,
# as an index into the plan's.
TASK = "\0task"


class Mix:
    """A plan, ready to be read."""

    def __init__(self, name: str, plan: Plan, request: Request, stop_on_empty: bool) -> None:
        """`request.keep` names the features to deliver besides the output features; None, all."""
        self.name, self.plan, self.stop_on_empty = name, plan, stop_on_empty
        declared = features.united(task.output_features for task in plan.tasks)
        self._keep = None if request.keep is None else {*declared, *request.keep}
        self.request = dataclasses.replace(request, keep=self._keep)
        with finding.naming_all_stale(plan.tasks):
            self.pipelines = [Pipeline(task, self.request) for task in plan.tasks]
        made = {pipeline.task.name: pipeline.features for pipeline in self.pipelines}
        features.check(name, made)
        self.features = features.united(made.values())
        self.rates = np.array(
            [[phase.rates.get(task.name, 0.0) for task in plan.tasks] for phase in plan.phases]
        )

    @property
    def matches_special_tokens(self) -> bool:
        """Whether some task's documents may come with their own BOS."""
        made = (feature for pipeline in self.pipelines for feature in pipeline.features.values())
        return any(markers.matches_special_tokens(feature.vocabulary) for feature in made)

    def stream(self, seed: int, state: Any = None) -> "MixedStream":
        """The mixed examples, in chunks."""
        return MixedStream(self, seed, state)

    def schedule(self, seed: int, state: Any = None) -> Schedule:
        """This host's draws."""
        host = self.request.host
        starts = [phase.start / host.count for phase in self.plan.phases]
        return Schedule(
            self.rates,
            starts,
            randomness.seed_of(seed if self.request.shuffle else 0, host.index),
            state,
        )

    def conform(self, index: int, chunk: Chunk) -> Chunk:
        """A chunk of one task, with the columns that the mixture delivers."""
        result = features.conform(chunk, self.pipelines[index].features, self.features, self._keep)
        if not self.request.count_trimmed:
            return result
        trimmed = chunks.columns_of(chunk).get(
            tokens.TRIMMED, pa.array(np.zeros(chunk.num_rows, np.int64))
        )
        return chunks.with_columns(
            result, {tokens.TRIMMED: trimmed, TASK: pa.array(np.full(chunk.num_rows, index))}
        )

    def dataset(self, seed: int | None, sample_fn: seqio.SampleFn | None = None) -> tf.data.Dataset:
        """The mixed examples, one at a time."""
        reseeds = self.request.reseeds_passes
        schemas = [pipeline.schema for pipeline in self.pipelines]
        if sample_fn is None and None not in schemas:
            for pipeline, schema in zip(self.pipelines, schemas, strict=True):
                pipeline.validate(tf_specs.spec_of(schema))
            specs = [
                tf_specs.spec_of(self.conform(i, chunks.empty(schema)).schema)
                for i, schema in enumerate(schemas)
            ]
            return tf_data.from_stream(
                self.stream, tf_specs.schema_of(self._common_spec(specs)), seed, reseeds
            )

        datasets = [self._task_dataset(pipeline, seed) for pipeline in self.pipelines]
        spec = self._common_spec([dataset.element_spec for dataset in datasets])
        if sample_fn is not None:
            seed = 42 if seed is None and not self.request.shuffle else seed  # As in seqio.
            return sample_fn(datasets, self.rates[0].tolist(), seed).prefetch(tf.data.AUTOTUNE)
        if self.request.num_epochs is not None and not self.stop_on_empty:
            # tf.data would go on drawing the tasks that have ended,
            # which takes long if the rest have tiny rates.
            try:
                return tf_data.from_stream(self.stream, tf_specs.schema_of(spec), seed, reseeds)
            except tf_specs.UnchunkableError:
                pass
        schema = pa.schema({TASK: pa.int64()})
        draws = tf_data.from_stream(
            lambda seed, state: _Draws(self.schedule(seed, state)), schema, seed, reseeds
        )
        choices = map_inline(draws, lambda draw: draw[TASK])
        mixed = tf.data.Dataset.choose_from_datasets(
            datasets, choices, stop_on_empty_dataset=self.stop_on_empty
        )
        return mixed.prefetch(tf.data.AUTOTUNE)

    def _task_dataset(self, pipeline: Pipeline, seed: int | None) -> tf.data.Dataset:
        conform = functools.partial(
            features.conform_example, own=pipeline.features, features=self.features, keep=self._keep
        )
        return pipeline.dataset(seed).map(
            tf_data.without_autograph(lambda example: conform(example)),
            num_parallel_calls=tf_data.CALLS_IN_FLIGHT,
        )

    def _common_spec(self, specs: list[dict[str, tf.TypeSpec]]) -> dict[str, tf.TypeSpec]:
        common = specs[0]
        for task, spec in zip(self.plan.tasks, specs, strict=True):
            if spec == common:
                continue
            merged = {
                name: part.most_specific_common_supertype([spec[name]])
                for name, part in common.items()
                if name in spec
            }
            if (
                merged.keys() != spec.keys()
                or merged.keys() != common.keys()
                or None in merged.values()
            ):
                raise TaskcacheError(
                    f"In mixture '{self.name}', '{task.name}' gives {spec}, and"
                    f" '{self.plan.tasks[0].name}' {specs[0]}."
                )
            common = merged
        return dict(sorted(common.items()))


class MixedStream:
    """The examples of a `Mix`. They do not depend on how many are taken at a time."""

    def __init__(self, mix: Mix, seed: int, state: Any) -> None:
        self._mix, self._seed = mix, seed
        state = state or {"schedule": None, "tasks": [None] * len(mix.pipelines)}
        self._stopped = state.get("stopped", False)
        self._schedule = mix.schedule(seed, state["schedule"])
        self._states: list[Any] = list(state["tasks"])
        # Opened when first drawn: of thousands of tasks, a first batch needs few.
        self._streams: dict[int, tf_data.Stream] = {}

    def take(self, limit: int) -> Chunk | None:
        while not self._stopped and (draws := self._schedule.take(limit)) is not None:
            parts: list[Chunk] = []
            places = []
            by_task = np.argsort(draws, kind="stable")
            tasks, starts, counts = np.unique(draws[by_task], return_index=True, return_counts=True)
            end = len(draws)
            for index, start, count in zip(
                tasks.tolist(), starts.tolist(), counts.tolist(), strict=True
            ):
                taken = self._take_from(index, count, parts)
                places.append(by_task[start : start + taken])
                if taken < count and self._mix.stop_on_empty:
                    self._stopped, end = True, min(end, by_task[start + taken])
            place = np.concatenate(places)
            order = np.argsort(place)[: np.count_nonzero(place < end)]
            if len(order):
                chunk = chunks.concat(parts)
                return chunk.slice(0, len(order)) if len(tasks) == 1 else chunks.take(chunk, order)
        return None

    def state(self) -> dict[str, Any]:
        for index, stream in self._streams.items():
            self._states[index] = stream.state()
        stopped = {"stopped": True} if self._stopped else {}
        return {"schedule": self._schedule.state(), "tasks": list(self._states), **stopped}

    def _take_from(self, index: int, count: int, parts: list[Chunk]) -> int:
        """Appends up to `count` examples of a task to `parts`, and returns how many."""
        pipeline = self._mix.pipelines[index]
        taken = 0
        while taken < count and index not in self._schedule.ended:
            is_new = index not in self._streams
            if is_new:
                self._streams[index] = pipeline.stream(self._seed, self._states[index])
            part = self._streams[index].take(count - taken)
            if part is None and pipeline.request.num_epochs is None:
                raise no_examples(pipeline.task.name)
            if part is None:
                self._schedule.ended.add(index)
                break
            if is_new:
                pipeline.validate(tf_specs.spec_of(part.schema))
            parts.append(self._mix.conform(index, part))
            taken += part.num_rows
        return taken


@dataclasses.dataclass(frozen=True)
class _Draws:
    """A schedule as a stream."""

    schedule: Schedule

    def take(self, limit: int) -> Chunk:
        return pa.record_batch({TASK: self.schedule.take(limit)})

    def state(self) -> Any:
        return self.schedule.state()
