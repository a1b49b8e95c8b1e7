"""One task's way from its cache or source to finished examples, as a stream or as a dataset."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

import seqio
import tensorflow as tf

from tasks.bridge import formatted_tensors, seqio_private, tf_data, tf_specs
from tasks.bridge.descriptions import TaskDescription
from tasks.core import randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors import tokens
from tasks.reading import datasets, first_examples
from tasks.reading import sizes as all_sizes
from tasks.reading.holdout_key import check_holdout_key
from tasks.reading.replayed import ReplayedWindows
from tasks.reading.request import Request
from tasks.reading.route import Route
from tasks.reading.sizes import Sizes
from tasks.reading.stream import Position, TaskStream
from tasks.staleness import definition


class Pipeline:
    """Constructing it checks what can be checked before reading."""

    def __init__(self, task: TaskDescription, request: Request, from_task: bool = False) -> None:
        """`from_task` says that the task's own `get_dataset` is the caller."""
        self.task, self.request = task, request
        self.route = route = Route(task, request, from_task)
        if any(map(step_kinds.is_tokenizer, route.steps.steps)) and not route.asks_task:
            check_special_tokens(task, request)
        if route.cache is None:
            check_holdout_key(task)

    @functools.cached_property
    def features(self) -> dict[str, seqio.Feature]:
        """The task's output features, without the optional ones that it does not make."""
        declared, schema = self.route.output_features, self.route.schema
        if schema is None and all(
            each.required or tokens.is_extra(each) for each in declared.values()
        ):
            return dict(declared)
        made = schema.names if schema else self._replayed(0, all_sizes.DEFAULT, 0, 0).element_spec
        return {name: f for name, f in declared.items() if f.required or name in made}

    def stream(
        self,
        seed: int,
        sizes: Sizes,
        position: Position | None = None,
        share: float = 0,
        finish: Callable[[Chunk], Chunk] = lambda examples: examples,
    ) -> TaskStream:
        """The examples, for a task with this share of its mixture. `finish` is a last step."""
        route, name = self.route, self.task.name
        if route.runs_in_windows:
            steps = route.counting_steps if self.request.for_groups else route.steps
            windows = route.windows(seed, sizes, share)
            return TaskStream(name, windows, steps, route.window_request, position, finish)
        # The last steps are cheaper on chunks, where they can also count what they trim.
        last = list(itertools.takewhile(tokens.is_one_to_one, reversed(route.after)))[::-1]
        last = [] if route.asks_task else last
        make = functools.partial(self._replayed, seed, sizes, len(last))
        replayed = ReplayedWindows(make, randomness.seed_of(seed, name, self.request.host.index))
        steps = route.bound([tokens.count_trimmed, *last])
        return TaskStream(name, replayed, steps, self.request, position, finish)

    def chunks(self) -> Iterator[Chunk]:
        """All of a finite stream."""
        return iter(self.stream(0, all_sizes.DEFAULT).read, None)

    def dataset(self, seed: int | None, sizes: Sizes | None = None) -> tf.data.Dataset:
        """The examples, one at a time."""
        dataset = datasets.of_route(self.route, seed, sizes or all_sizes.DEFAULT)
        formatted_tensors.check(dataset)
        self.validate(dataset.element_spec)
        return dataset

    def validate(self, spec: Mapping[str, tf.TypeSpec]) -> None:
        """Raises unless examples of this spec have the task's output features."""
        task = self.task
        seqio_private.validate(task.original, spec)
        if task.has_default_features and "inputs" in spec and "inputs" not in task.output_features:
            raise TaskcacheError(
                "Its preprocessors make 'inputs' after tokenizing.",
                remedy="Give the task output_features=['inputs', 'targets'].",
                task=task.name,
            )

    def _replayed(self, seed: int, sizes: Sizes, leave: int, first_epoch: int) -> tf.data.Dataset:
        """A dataset whose examples chunks can hold."""
        route, epochs, keep = copy.copy(self.route), self.request.num_epochs, self.request.keep
        route.request = dataclasses.replace(
            self.request,
            for_groups=False,
            is_replayed=True,
            num_epochs=epochs and epochs - first_epoch,
        )
        dataset = datasets.of_route(route, seed, sizes, leave)
        if keep is None or all(map(tf_specs.is_chunkable, dataset.element_spec.values())):
            return dataset
        kept = {*keep, *self.task.output_features}
        return dataset.map(
            tf_data.without_autograph(lambda x: {name: x[name] for name in x if name in kept})
        )


def check_special_tokens(
    task: TaskDescription, request: Request, is_last_run: bool = False
) -> None:
    """Raises if the split's first examples need the user to choose `special_tokens=`.

    Steps that might remember those examples are tried only if no run follows.
    """
    from_cache = request.use_cached and task.supports_caching
    if not first_examples.undecided_vocabularies(task.output_features):
        return
    if is_last_run or definition.can_undo_a_run(task, from_cache):
        with definition.leaving_no_state(task, from_cache):
            first_examples.check_special_tokens(task, request.split, texts_in_order(task, request))


def texts_in_order(task: TaskDescription, request: Request) -> Iterator[Chunk]:
    """One pass over a whole split, as it reaches the tokenizer."""
    in_order = Request(
        request.sequence_length,
        request.split,
        request.use_cached,
        shuffle=False,
        keep=(),
        is_preview=True,
        stops_at_tokenizer=True,
    )
    return Pipeline(task, in_order, from_task=True).chunks()
