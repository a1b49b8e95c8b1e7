"""Decides where a task, ours or a plain seqio one, gets its examples, and which steps follow."""

import dataclasses
import functools
from collections.abc import Iterator

import pyarrow as pa
import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.cache.records import Records
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError, suggestion
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors import tokens
from tasks.preprocessors.running import Steps
from tasks.preprocessors.steps import Preprocessor, Trait
from tasks.reading import chosen_steps, finding, outlines, sizes
from tasks.reading.indexed import Indexed, IndexedWindows
from tasks.reading.request import Request
from tasks.reading.sequential import SequentialWindows
from tasks.reading.sizes import Sizes
from tasks.reading.unindexed import Kept, Pieces, ShardPieces, SourcePieces
from tasks.reading.windows import Windows
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.staleness import definition


class Route:
    """It reads no example.

    Attributes:
        asks_task: whether a subclass changes how it is read, and so must be asked for its examples.
        shuffles: whether the examples are shuffled, which a source may decline.
        buffer: the `shuffle_buffer_size` in force.
        before, after: the steps before and after the cache.
        steps: those of them that run.
        input_schema: that of the windows; None if only tf.data can read the source.
    """

    def __init__(self, task: TaskDescription, request: Request, from_task: bool = False) -> None:
        """`from_task` says that the task's own `get_dataset` is the caller."""
        _check_allowed(task, request)
        self.task, self.request = task, request
        self.asks_task = not from_task and (task.has_own_get_dataset or task.has_own_reading)
        self.uses_cache = request.use_cached and task.supports_caching
        self.buffer = task.shuffle_buffer_size and (
            request.shuffle_buffer_size or task.shuffle_buffer_size
        )
        self.output_features = chosen_steps.features_of(task, request)
        self.before, self.after = chosen_steps.steps_of(task, request)
        definition.remember_state(task, self.uses_cache)
        self.cache = finding.require(task) if self.uses_cache and not self.asks_task else None
        if self.uses_cache and self.asks_task and not task.knows_its_module:
            finding.require_view(task)  # Our own Task sees to that.
        self.steps = self.bound([*([] if self.cache else self.before), *self.after])
        for step in () if self.uses_cache and self.asks_task else self.steps.steps:
            if step_kinds.has_trait(step, Trait.NEEDS_BUILD):
                raise step_kinds.needs_cache(step, task.name)
        self.shuffles = request.shuffle
        if self.cache is None:
            _check_has_split(task, request.split)
            if isinstance(task.source, FileSource):
                self.shuffles = task.source.shuffles(request.split, request.shuffle)
        self._stored = self._open_cache(self.cache) if self.cache else self._find_files()
        self.input_schema: pa.Schema | None = None
        if self._stored is not None:
            holder = task.source if isinstance(self._stored, list) else self._stored
            self.input_schema = holder.schema

    @property
    def runs_in_windows(self) -> bool:
        """False if tf.data must do some of the work on the whole stream."""
        return self.input_schema is not None and self.steps.per_example

    @property
    def seeks(self) -> bool:
        """Whether a stream resumes without replay."""
        return isinstance(self._stored, Records) and self.runs_in_windows

    @functools.cached_property
    def schema(self) -> pa.Schema | None:
        """The finished examples' schema, if every step runs on chunks."""
        if self.input_schema is None:
            return None
        count, schema = self.steps.known_prefix(self.input_schema)
        return schema if count == len(self.steps) else None

    @functools.cached_property
    def counting_steps(self) -> Steps:
        """The steps, made to count the tokens that are trimmed after the last foreign one."""
        steps = list(self.steps.steps)
        ends = [index + 1 for index, step in enumerate(steps) if step_kinds.is_opaque(step)]
        start = max(ends, default=0)
        return self.bound([*steps[:start], tokens.count_trimmed, *steps[start:]])

    @property
    def is_in_outline(self) -> bool:
        """Whether windows have spans in place of tokens."""
        if not self.request.for_groups or not isinstance(self._stored, Records):
            return False
        return outlines.suffice(self._stored, self.steps)

    @property
    def window_request(self) -> Request:
        """The request as windows are to follow it."""
        return dataclasses.replace(self.request, shuffle=self.shuffles)

    def bound(self, steps: list[Preprocessor]) -> Steps:
        """Some steps with the task's arguments."""
        return Steps(steps, self.output_features, self.request.sequence_length)

    def windows(self, seed: int, sizes: Sizes, share: float = 0) -> Windows:
        """For a task with an `input_schema`, and with this share of its mixture."""
        seed = randomness.seed_of(seed, self.task.name, self.request.host.index)
        arguments = self.window_request, sizes, seed, self.buffer or 0
        examples: Indexed
        if isinstance(self._stored, Records):
            examples = self._stored
        else:
            pieces, pool, may_keep = self._pieces(sizes)
            if pool or not may_keep or pieces.stored_bytes > sizes.kept_bytes:
                return SequentialWindows(pieces, *arguments, pool)
            examples = Kept(pieces)
        in_outline = self.is_in_outline
        return IndexedWindows(examples, *arguments, share if in_outline else 0, in_outline)

    def inputs(self) -> Iterator[Chunk]:
        """The examples before `steps`, in small windows."""
        windows = self.windows(0, dataclasses.replace(sizes.DEFAULT, tokens_per_buffered_example=0))
        window = windows.read(windows.first())
        while window is not None:
            if window.examples.num_rows:
                yield chunks.features_of(window.examples)
            window = windows.read(window.following)

    def _pieces(self, sizes: Sizes) -> tuple[Pieces, int | None, bool]:
        """Also the source's size of a pool, and whether every read gives the same."""
        if isinstance(self._stored, ShardPieces):
            return self._stored, None, True
        source, split = self.task.source, self.request.split
        assert isinstance(self._stored, list)
        pieces = SourcePieces(source, split, self._stored, sizes.piece_bytes)
        pool = source.pool_size(split) if self.shuffles else None
        return pieces, pool, self.request.try_in_mem_cache and not source.runs_python

    def _open_cache(self, cache: Cache) -> Records | ShardPieces:
        split, keep, unused = self.request.split, self.request.keep, []
        if keep is not None and not any(map(step_kinds.is_opaque, self.after)):
            keywords = (step_kinds.function_and_keywords(step)[1] for step in self.after)
            named = [*keep, *self.task.output_features, *(k.get("feature") for k in keywords)]
            unused = [name for name in cache.parser(split).schema.names if name not in named]
        if isinstance(cache, Build):
            return Records(cache, split, unused)
        return ShardPieces(cache, split, unused)

    def _find_files(self) -> list[File] | None:
        # Steps that seqio would give the source's own order must get it here too.
        on_source = self.bound(self.before if self.task.supports_caching else self.after)
        if self.asks_task or not isinstance(self.task.source, FileSource):
            return None
        return self.task.source.find_files(self.request.split) if on_source.per_example else None


def _check_allowed(task: TaskDescription, request: Request) -> None:
    if task.requires_caching and not request.use_cached and not request.is_preview:
        raise TaskcacheError(
            "It requires caching, but was called with use_cached=False.", task=task.name
        )
    can_shuffle = task.shuffle_buffer_size is not None or task.source.performs_internal_shuffling
    if request.shuffle and not can_shuffle:
        raise TaskcacheError(
            "Shuffling is disallowed: its shuffle_buffer_size is None.", task=task.name
        )


def _check_has_split(task: TaskDescription, split: str) -> None:
    # As in seqio, a function may serve splits that it does not list.
    if not isinstance(task.source, seqio.FunctionDataSource) and split not in task.splits:
        splits = list(task.splits)
        raise TaskcacheError(
            f"It has no split '{split}', only {splits}.{suggestion(split, splits)}", task=task.name
        )
