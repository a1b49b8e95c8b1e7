"""A *run* is a loader's definitions, opened on the builds that it will read."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from tasks.batching import converters
from tasks.batching.feed import Feed, Progress
from tasks.batching.groups import COUNTS, Batcher
from tasks.batching.model_features import ModelFeatures
from tasks.batching.padding import PaddedFeatures
from tasks.bridge.descriptions import MixtureDescription
from tasks.core import randomness
from tasks.errors import TaskcacheError
from tasks.loading import identity
from tasks.loading.arguments import Arguments
from tasks.mixing import datasets, features
from tasks.mixing.mix import Mix
from tasks.mixing.plan import Planner
from tasks.mixing.schedule import Phase
from tasks.mixing.stream import MixedStream, MixPosition
from tasks.preprocessors.running import Steps
from tasks.reading import finding, sizes
from tasks.reading.pipeline import Pipeline
from tasks.reading.replayed import ReplayedWindows
from tasks.reading.sizes import Sizes
from tasks.reading.stream import Position, TaskStream
from tasks.vocabularies import markers


class Run:
    """Constructing it raises if a cache is stale, unless `builds` names the one to read.

    Attributes:
        identity: what a state must agree with.
        tasks: the `identity` of each task, with last those that have been removed.
    """

    def __init__(self, arguments: Arguments, builds: Mapping[str, str]) -> None:
        self.arguments, self.sizes = arguments, sizes.DEFAULT
        self.choices = finding.Choices(builds)
        self.planner = Planner(arguments.stream_request)
        with self.choices.in_force():
            self.mix = self._open_mix()
            self.identity = identity.of_run(arguments)
            self.tasks = identity.of_tasks(self.mix, self.planner.targets(arguments.provider))
        self._features = self._batch_features()

    @property
    def resumes_by_replay(self) -> bool:
        """Whether resuming has to read again some or all of what came before."""
        routes = (self.mix.pipelines[task.name].route for task in self.mix.plan.tasks)
        return self.arguments.in_tf_data or not all(route.seeks for route in routes)

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether all batches have the same."""
        return isinstance(self._features, ModelFeatures) and not self.arguments.max_tokens

    @property
    def stream_names(self) -> list[str]:
        """The tasks, as a stream and its counts have them. What tf.data has mixed is one."""
        return [""] if self.arguments.in_tf_data else list(self.tasks)

    def start(self) -> Progress:
        """That of a new loader."""
        counts = np.zeros((len(self.stream_names), len(COUNTS)), np.int64)
        return Progress(vars(MixPosition()), None, counts, counts)

    def resumed(
        self,
        sizes: Sizes,
        phases: Sequence[Phase],
        removed: Mapping[str, identity.TaskIdentity],
        finishing: Mapping[str, Pipeline],
    ) -> Self:
        """The run as a state goes on with it. Removed tasks may be `finishing` its group."""
        run, mix = copy.copy(self), copy.copy(self.mix)
        mix.plan = dataclasses.replace(mix.plan, phases=list(phases))
        mix.pipelines = {**mix.pipelines, **finishing}
        run.mix, run.sizes, run.tasks = mix, sizes, {**self.tasks, **removed}
        return run

    def feed(self, start: Progress) -> Feed:
        """The steps from `start` on. Nothing is read yet."""
        given = self.arguments
        own_seed = randomness.seed_of(given.seed or 0, given.request.host.index)
        has_own_order = given.readers.count > 1 and not given.global_batch_size
        batcher = Batcher(
            features=self._features,
            task_names=self.stream_names,
            with_task_ids=given.task_ids,
            slots_per_batch=given.slots_per_batch,
            max_tokens=given.max_tokens,
            round_shapes=given.round_shapes,
            seed=given.stream_seed if given.is_shared else own_seed,
            host=given.readers,
            own_seed=own_seed if has_own_order and given.request.shuffle else None,
        )
        return Feed(batcher, self.stream(MixPosition(**start.stream)), start, has_own_order)

    def stream(self, start: MixPosition) -> MixedStream:
        """The examples, or the rows that a foreign converter has made of them."""
        if not self.arguments.in_tf_data:
            return self.mix.stream(self.arguments.stream_seed, self.sizes, start)

        def open_rows(name: str, position: Position | None) -> TaskStream:
            seed = randomness.seed_of(self.arguments.stream_seed, self.mix.request.host.index)
            rows = ReplayedWindows(self._dataset, seed)
            return TaskStream(self.mix.name, rows, Steps([], {}), self.mix.request, position)

        return MixedStream(open_rows, [Phase("", 0, {"": 1})], 1, 0, False, self.sizes, start)

    def _dataset(self, first_epoch: int) -> tf.data.Dataset:
        given, mix = self.arguments, self.mix
        with self.choices.in_force():
            if first_epoch and mix.request.num_epochs:
                left = dataclasses.replace(
                    mix.request, num_epochs=mix.request.num_epochs - first_epoch
                )
                mix = Mix(mix.name, mix.plan, left, mix.stop_on_empty)
            dataset = datasets.mixed(mix, given.stream_seed, given.sample_fn, self.sizes)
        if given.converter is None or not given.has_foreign_converter:
            return dataset
        converter = converters.with_start_id(given.converter, mix.features)
        return converters.convert(converter, dataset, given.lengths, mix.features)

    def _open_mix(self) -> Mix:
        given, request = self.arguments, self.planner.request
        plan = self.planner.plan(given.provider)
        if given.converter is not None:
            declared = features.united(task.output_features for task in plan.tasks)
            added_bos = converters.added_bos(given.converter, given.lengths, declared)
            request = dataclasses.replace(request, added_bos=added_bos)
        stops = isinstance(given.provider, MixtureDescription) and given.provider.stop_on_empty
        return Mix(given.provider.name, plan, request, stops)

    def _batch_features(self) -> ModelFeatures | PaddedFeatures:
        converter, lengths, mix = self.arguments.converter, self.arguments.lengths, self.mix
        if converter is not None:
            converters.check_keeps_inputs(converter, lengths, mix.features, mix.name)
        if self.arguments.has_foreign_converter:
            converters.check_takes_mask(converter, mix.features, mix.name)
            markers.warn_if_zero_is_a_token(mix.features)
            return PaddedFeatures({}, with_lengths=False)
        if converter is not None:
            made = converters.on_chunks(converter, lengths, mix.features)
        for name in lengths:
            if name not in mix.features or not mix.features[name].rank:
                raise TaskcacheError(
                    f"'{mix.name}' has no sequence '{name}'; its features are {list(mix.features)}."
                )
        return PaddedFeatures(lengths, with_lengths=True) if converter is None else made
