"""The tasks of a plan, ready to be read as one."""

import dataclasses
import functools

import seqio

from tasks.bridge import tf_specs
from tasks.bridge.descriptions import TaskDescription
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.mixing import features
from tasks.mixing.plan import Plan
from tasks.mixing.stream import MixedStream, MixPosition
from tasks.reading import finding
from tasks.reading.pipeline import Pipeline
from tasks.reading.request import Request
from tasks.reading.sizes import Sizes
from tasks.reading.stream import Position, TaskStream


class Mix:
    """`pipelines` has the plan's tasks by name."""

    def __init__(self, name: str, plan: Plan, request: Request, stop_on_empty: bool) -> None:
        """`request.keep` names the features to deliver besides the output features; None, all."""
        self.name, self.plan, self.stop_on_empty = name, plan, stop_on_empty
        declared = features.united(task.output_features for task in plan.tasks)
        keep = None if request.keep is None else {*declared, *request.keep}
        self.request = dataclasses.replace(request, keep=keep)
        with finding.naming_all_stale(plan.tasks):
            self.pipelines = {task.name: Pipeline(task, self.request) for task in plan.tasks}
        made: dict[str, features.Features] = {
            name: pipeline.features for name, pipeline in self.pipelines.items()
        }
        made = features.without_odd_extras(made)
        features.check(name, made)
        self.features: dict[str, seqio.Feature] = features.united(made.values())
        if keep is not None:
            self.request = dataclasses.replace(
                request, keep={*self.features, *(request.keep or ())}
            )

    def pipeline_beside(self, task: TaskDescription) -> Pipeline:
        """For a task outside the plan, whose examples must fit in with the others."""
        pipeline = Pipeline(task, self.request)
        own = {
            name: each
            for name, each in pipeline.features.items()
            if name in self.features or each.required
        }
        features.check(self.name, {self.name: self.features, task.name: own})
        return pipeline

    def schedule_seed(self, seed: int) -> int:
        """It differs between hosts, which would otherwise draw the same task at the same time."""
        return randomness.seed_of(seed if self.request.shuffle else 0, self.request.host.index)

    def stream(self, seed: int, sizes: Sizes, start: MixPosition) -> MixedStream:
        """The mixed examples."""
        phases = self.plan.phases

        def open_task(name: str, position: Position | None) -> TaskStream:
            pipeline = self.pipelines[name]
            share = max(phase.rates.get(name, 0.0) for phase in phases)
            if schema := pipeline.route.schema:
                pipeline.validate(tf_specs.spec_of(schema))
            finish = functools.partial(self._finished, pipeline)
            return pipeline.stream(seed, sizes, position, share, finish)

        hosts, own_seed = self.request.host.count, self.schedule_seed(seed)
        return MixedStream(open_task, phases, hosts, own_seed, self.stop_on_empty, sizes, start)

    def conform(self, pipeline: Pipeline, examples: Chunk) -> Chunk:
        """A chunk of one task, with the features that the mixture delivers."""
        return features.conform(examples, pipeline.features, self.features, self.request.keep)

    def _finished(self, pipeline: Pipeline, examples: Chunk) -> Chunk:
        if pipeline.route.schema is None:
            pipeline.validate(tf_specs.spec_of(examples.schema))
        conformed = self.conform(pipeline, chunks.features_of(examples))
        if not self.request.for_groups:
            return conformed
        hidden = {k: v for k, v in chunks.columns_of(examples).items() if not k.isprintable()}
        return chunks.with_columns(conformed, hidden)
