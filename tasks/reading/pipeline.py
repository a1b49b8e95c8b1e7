"""Decides how a task, ours or a plain seqio one, is read: how far in chunks,
and from where in tf.data.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import formatted_tensors, seqio_private, tf_data, tf_specs
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache.build import Build
from tasks.core import chunks, randomness
from tasks.errors import TaskcacheError, suggestion
from tasks.preprocessors import objectives, tokens
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.steps import Steps
from tasks.reading import finding, first_examples
from tasks.reading.streams import DatasetStream, no_examples, open_windows
from tasks.reading.windows import (
    TINY_BYTES,
    Host,
    IndexedWindows,
    PieceWindows,
    Windows,
    unindexed_windows,
)
from tasks.sources.base import FileSource
from tasks.staleness import definition
from tasks.vocabularies import markers

_PIECE_BYTES = 256 << 10
_IN_MEMORY_EXAMPLES = 10_000
# A step may need several small epochs to give its first example, as one that batches does.
_PROBE_EXAMPLES = 20_000


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `get_dataset`, the seed apart."""

    sequence_length: Mapping[str, Any] | None = None
    split: str = "train"
    use_cached: bool = False
    shuffle: bool = True
    shard_info: seqio.ShardInfo | None = None
    num_epochs: int | None = 1
    trim: bool = True
    shuffle_buffer_size: int | None = None
    try_in_mem_cache: bool = True
    keep: Collection[str] | None = None  # The features that the caller will use; None for all.
    count_trimmed: bool = False
    is_preview: bool = False  # Reads the source even of a task that requires its cache.
    stops_at_tokenizer: bool = False
    added_bos: tuple[str, int] | None = None  # The feature that a converter starts with this id.
    for_loader: bool = False  # A loader's saved states depend on the order that it is given.

    def __post_init__(self) -> None:
        if self.num_epochs == -1:  # As `Dataset.repeat` takes it.
            object.__setattr__(self, "num_epochs", None)
        if self.num_epochs is not None and self.num_epochs < 0:
            raise TaskcacheError(f"num_epochs must be None or a count, but is {self.num_epochs}.")
        for name, length in (self.sequence_length or {}).items():
            if isinstance(length, int | float) and (length < 1 or not isinstance(length, int)):
                raise TaskcacheError(
                    f"The length of '{name}' must be a whole number, 1 or more, but is {length}."
                )

    @property
    def reseeds_passes(self) -> bool:
        """Whether each pass over a dataset gets new seeds. A loader makes only one."""
        return bool(self.shuffle or self.for_loader)

    @property
    def host(self) -> Host:
        """The caller's place among the hosts."""
        return (
            Host(self.shard_info.index, self.shard_info.num_shards) if self.shard_info else Host()
        )


class Pipeline:
    """One task's way from its cache or source to finished examples."""

    def __init__(self, task: TaskDescription, request: Request, from_task: bool = False) -> None:
        """`from_task` says that the task's own `get_dataset` is the caller,
        and must not be called back.
        """
        self.task, self.request = task, request
        # A subclass that changes how it is read must be asked for its examples.
        self._asks_task = not from_task and (task.has_own_get_dataset or task.has_own_reading)
        self._use_cached = request.use_cached and task.supports_caching
        if task.requires_caching and not request.use_cached and not request.is_preview:
            raise TaskcacheError(
                "It requires caching, but was called with use_cached=False.", task=task.name
            )
        if (
            request.shuffle
            and task.shuffle_buffer_size is None
            and not task.source.performs_internal_shuffling
        ):
            raise TaskcacheError(
                "Shuffling is disallowed: its shuffle_buffer_size is None.", task=task.name
            )
        self._buffer = task.shuffle_buffer_size and (
            request.shuffle_buffer_size or task.shuffle_buffer_size
        )
        self._before, self._after = list(task.steps_before_cache), list(task.steps_after_cache)
        if request.added_bos:
            self._drop_own_bos(*request.added_bos)
        if request.trim and request.sequence_length:
            self._after.append(tokens.trim)
        if request.stops_at_tokenizer:
            kept = [*itertools.takewhile(_is_no_tokenizer, [*self._before, *self._after])]
            self._before, self._after = kept[: len(self._before)], kept[len(self._before) :]
        self._shuffle = request.shuffle
        definition.remember_state(task, self._use_cached)
        self.cache = finding.require(task) if self._use_cached and not self._asks_task else None
        if self._use_cached and self._asks_task and not task.knows_its_module:
            finding.require_view(task)  # Our own Task sees to that.
        # As in seqio, a function may serve splits that it does not list.
        lists_splits = not isinstance(task.source, seqio.FunctionDataSource)
        if self.cache is None and lists_splits and request.split not in task.splits:
            splits = list(task.splits)
            raise TaskcacheError(
                f"It has no split '{request.split}', only"
                f" {splits}.{suggestion(request.split, splits)}",
                task=task.name,
            )
        if self.cache is None and isinstance(task.source, FileSource):
            self._shuffle = task.source.shuffles(request.split, request.shuffle)
        self.steps = self._steps([*([] if self.cache else self._before), *self._after])
        self.windows = self._windows()
        if any(map(step_kinds.is_tokenizer, self.steps.steps)) and not self._asks_task:
            check_special_tokens(task, request)
        if self.cache is None:
            check_holdout_key(task)

    @property
    def seeks(self) -> bool:
        """Whether a stream resumes without replay."""
        return self.windows is not None and self.windows.seeks and self.steps.per_example

    @functools.cached_property
    def schema(self) -> pa.Schema | None:
        """The finished examples' schema, if every step runs on chunks."""
        if self.windows is None:
            return None
        count, schema = self.steps.known_prefix(self.windows.schema)
        return schema if count == len(self.steps) else None

    @functools.cached_property
    def features(self) -> dict[str, seqio.Feature]:
        """The task's output features, without the optional ones that it does not make."""
        declared = self.task.output_features
        if all(feature.required for feature in declared.values()):
            return dict(declared)
        made = self.schema.names if self.schema else self._examples(0).element_spec
        return {name: f for name, f in declared.items() if f.required or name in made}

    def stream(self, seed: int, state: Any = None) -> tf_data.Stream:
        """The examples, in chunks."""
        if self.windows is None or not self.steps.per_example:
            # The last steps are cheaper on chunks, where they can also count what they trim.
            last = (
                []
                if self._asks_task
                else list(itertools.takewhile(tokens.is_one_to_one, reversed(self._after)))
            )
            dataset, keep = self._examples(seed, len(last), for_stream=True), self.request.keep
            if keep is not None and not all(
                map(tf_specs.is_chunkable, dataset.element_spec.values())
            ):
                kept = {*keep, *self.task.output_features}
                dataset = dataset.map(
                    tf_data.without_autograph(
                        lambda example: {k: v for k, v in example.items() if k in kept}
                    )
                )
            return DatasetStream(
                dataset, state, self._steps([tokens.count_trimmed, *reversed(last)])
            )
        steps = self.counting_steps() if self.request.count_trimmed else self.steps
        return self._window_stream(steps, self.request.num_epochs, seed, state)

    def counting_steps(self) -> Steps:
        """The steps, made to count the tokens that are trimmed after the last foreign one."""
        steps = list(self.steps.steps)
        start = max(
            (index + 1 for index, step in enumerate(steps) if step_kinds.is_opaque(step)), default=0
        )
        return self._steps([*steps[:start], tokens.count_trimmed, *steps[start:]])

    def dataset(self, seed: int | None) -> tf.data.Dataset:
        """The examples, one at a time."""
        dataset = self._examples(seed)
        formatted_tensors.check(dataset)
        self.validate(dataset.element_spec)
        return dataset

    def _examples(
        self, seed: int | None, leave: int = 0, for_stream: bool = False
    ) -> tf.data.Dataset:
        """The examples as they are before the last `leave` steps.

        `for_stream` allows a quicker graph of the same examples. Others keep theirs, since a
        checkpoint depends on it.
        """
        task, request = self.task, self.request
        if self._asks_task:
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
        dataset, steps = self._start(seed, for_stream)
        if request.num_epochs is None and any(map(step_kinds.may_filter, steps.steps)):
            self._check_not_emptied(seed)
        own_seed = (
            None if seed is None else randomness.seed_of(seed, task.name, request.host.index) >> 8
        )
        dataset = steps[: len(steps) - leave].on_dataset(dataset, own_seed)
        if (
            self._shuffle
            and self._buffer
            and (self.windows is None or any(map(step_kinds.may_filter, steps.steps)))
        ):
            dataset = dataset.shuffle(self._buffer, seed=own_seed)
        if request.num_epochs is None and self.windows is None:
            dataset = tf_data.ending_in_error(dataset, str(no_examples(task.name)))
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

    def _drop_own_bos(self, feature: str, bos_id: int) -> None:
        """From whole documents only: a piece or a window may start with any token."""
        vocabularies = (each.vocabulary for each in self.task.output_features.values())
        if not any(markers.may_start_with(vocabulary, bos_id) for vocabulary in vocabularies):
            return
        if not any(map(objectives.joins_documents, self._after)):
            ends = [i + 1 for i, step in enumerate(self._after) if step_kinds.is_tokenizer(step)]
            step = functools.partial(tokens.drop_bos, feature=feature, bos_id=bos_id)
            self._after.insert(max(ends, default=0), step)

    def _steps(self, steps: list[step_kinds.Preprocessor]) -> Steps:
        return Steps(steps, self.task.output_features, self.request.sequence_length)

    def _windows(self) -> Windows | None:
        task, request = self.task, self.request
        if self.cache:
            unused = []
            if request.keep is not None and not any(map(step_kinds.is_opaque, self._after)):
                copies = (name + tokens.PRETOKENIZED for name in task.output_features)
                unused = [name for name in copies if name not in request.keep]
            if isinstance(self.cache, Build):
                return IndexedWindows(
                    self.cache, request.split, request.host, self._buffer or 0, unused
                )
            return unindexed_windows(self.cache, request.split, request.host, unused)
        source = task.source
        # Steps that seqio would give the source's own order must get it here too.
        on_source = self._steps(self._before if task.supports_caching else self._after)
        if not isinstance(source, FileSource) or not on_source.per_example or self._asks_task:
            return None
        files = source.find_files(request.split)
        return PieceWindows(
            source.pieces(files, _PIECE_BYTES),
            sum(file.size for file in files),
            functools.partial(source.read, request.split),
            source.schema,
            request.host,
            source.pool_size(request.split) if self._shuffle else None,
            may_keep=request.try_in_mem_cache and not source.runs_python,
        )

    def _window_stream(
        self, steps: Steps, epochs: int | None, seed: int, state: Any
    ) -> tf_data.Stream:
        assert self.windows is not None
        return open_windows(self.task.name, self.windows, steps, self._shuffle, seed, epochs, state)

    def _start(self, seed: int | None, for_stream: bool = False) -> tuple[tf.data.Dataset, Steps]:
        """All epochs, as far as they get without foreign steps after the cache,
        and the steps that remain.
        """
        if self.windows is None:
            return self._source_epochs(seed, for_stream), self._steps(self._after)
        count, schema = self.steps.known_prefix(self.windows.schema)
        # In tf.data nothing is carried between batches,
        # so a step that joins documents stays in the stream.
        joined = max(
            (i + 1 for i, step in enumerate(self.steps.steps) if objectives.joins_documents(step)),
            default=0,
        )
        if joined > count and self.steps[:joined].per_example:
            traced = self.steps[count:joined].on_dataset(
                tf_data.from_chunk(chunks.empty(schema)), 0
            )
            count, schema = joined, tf_specs.schema_of(dict(sorted(traced.element_spec.items())))
        open_stream: Callable[[int, Any], tf_data.Stream]
        open_stream = functools.partial(
            self._window_stream, self.steps[:count], self.request.num_epochs
        )
        return (
            tf_data.from_stream(open_stream, schema, seed, self.request.reseeds_passes),
            self.steps[count:],
        )

    def _source_epochs(self, seed: int | None, for_stream: bool) -> tf.data.Dataset:
        request, host, before = self.request, self.request.host, self._steps(self._before)
        source = (
            self.task.source if self._shuffle else seqio_private.in_file_order(self.task.source)
        )
        size = source.num_input_examples(request.split)
        any_way = source.supports_arbitrary_sharding and not isinstance(source, FileSource)
        any_way = any_way and (size is None or size >= host.count)
        by_source = (
            host.count == 1 or any_way or len(source.list_shards(request.split)) >= host.count
        )
        if not by_source:
            # Hosts take turns at the examples, so all must see them in one order,
            # whatever their seeds.
            seed = 0
        read = source.get_dataset
        if request.for_loader and isinstance(source, FileSource):
            read = source.get_dataset_for_replay
        dataset = read(
            split=request.split,
            shuffle=self._shuffle and by_source,
            seed=seed if seqio_private.takes_seed(source) else None,
            shard_info=request.shard_info if by_source else None,
        )
        is_small = (size and size < _IN_MEMORY_EXAMPLES) or (
            for_stream and _is_one_tiny_file(source, request.split)
        )
        if request.try_in_mem_cache and is_small:
            dataset = dataset.cache()
        if by_source:
            own_seed = None if seed is None else randomness.seed_of(seed, host.index) >> 8
            # Each epoch would start these steps anew, which costs more than a few examples do.
            late = (
                list(itertools.takewhile(step_kinds.is_plain_map, reversed(self._before)))
                if for_stream
                else []
            )
            cut = len(before) - len(late)
            return before[cut:].on_dataset(
                before[:cut].on_dataset(dataset, own_seed).repeat(request.num_epochs), None
            )
        if any(map(step_kinds.may_filter, before.steps)):
            return (
                before.on_dataset(dataset, 0)
                .repeat(request.num_epochs)
                .shard(host.count, host.index)
            )
        return before.on_dataset(
            dataset.repeat(request.num_epochs).shard(host.count, host.index), host.index << 16
        )

    def _check_not_emptied(self, seed: int | None) -> None:
        """A filter that passes nothing would wait for ever on endless epochs,
        so try it on a few.
        """
        once = dataclasses.replace(
            self.request, num_epochs=1, shard_info=None, shuffle=False, try_in_mem_cache=False
        )
        # On the same build, though a newer one may have come.
        choices = finding.Choices(made={self.task: self.cache} if self.cache else {})
        with choices.in_force(), definition.leaving_no_state(self.task, self._use_cached):
            epoch, steps = Pipeline(self.task, once, from_task=True)._start(seed)
            probe = steps.on_dataset(epoch.concatenate(epoch.repeat().take(_PROBE_EXAMPLES)), 0)
            if not any(True for _ in probe.take(1)):
                raise no_examples(self.task.name)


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


def check_holdout_key(task: TaskDescription) -> None:
    """Raises if the holdout goes by `targets` alone, and that may be just a label."""
    source = task.source
    if not isinstance(source, FileSource) or not source.holdout or source.holdout_key:
        return
    unhashed = [name for name in source.schema.names if name != "targets"]
    if source.holdout_features != ["targets"] or not unhashed:
        return
    features = task.output_features
    texts = {name for name in features if not isinstance(features[name], seqio.ContinuousFeature)}
    if any(map(objectives.makes_inputs, [*task.steps_before_cache, *task.steps_after_cache])):
        texts.discard("inputs")
    if texts - {"targets"}:
        raise TaskcacheError(
            f"Its holdout would go by 'targets' alone, though the model also gets"
            f" {sorted(texts - {'targets'})}. If 'targets' is a label, whole classes would be held"
            " out.",
            remedy=f"Give the source holdout_key=, with the text among {source.schema.names}.",
            task=task.name,
        )


def texts_in_order(task: TaskDescription, request: Request) -> Iterator[chunks.Chunk]:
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
    return tf_data.drain(Pipeline(task, in_order, from_task=True).stream(0))


def _is_no_tokenizer(step: step_kinds.Preprocessor) -> bool:
    return not step_kinds.is_tokenizer(step)


def _is_one_tiny_file(source: seqio.DataSource, split: str) -> bool:
    """Whether each epoch gives the same few examples in the same order."""
    has_stock_reader = (
        type(source) is seqio.TFExampleDataSource and source.reader_cls is tf.data.TFRecordDataset
    )
    if type(source) is not seqio.TextLineDataSource and not has_stock_reader:
        return False
    files = source.list_shards(split)
    return len(files) == 1 and os.path.isfile(files[0]) and os.path.getsize(files[0]) <= TINY_BYTES
