"""Tells the kinds of preprocessor apart, and runs each on a chunk or on a dataset.

A *known* step has a function that does its work on a whole chunk. Any other seqio preprocessor
is *foreign*, and sees one example at a time through tf.data. A foreign step is *per-example* if
it treats each example alone, so that the data can be cut anywhere; others may skip, batch or
deduplicate, and must see their input whole and in order.
"""

import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private, tf_data, tf_specs
from tasks.bridge.descriptions import Preprocessor
from tasks.bridge.tf_private import WithCallsInFlight
from tasks.core import chunks, randomness, spans
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.vocabularies import markers

ChunkFunction = Callable[..., Chunk]

# *Tags* are columns that follow an example through the steps. Foreign steps never see them. They
# are gone after a step that does not tell which example it made of which.
ORIGIN = "\0origin"  # Where it came from. A window of joined documents has a list.
POOL = "\0pool"  # Examples are shuffled among those with the same number.

# `seqio.map_seed_manager` keeps the next seed in a global.
SEED_LOCK = threading.RLock()

_KNOWN: dict[Preprocessor, ChunkFunction] = {}
_TOKENIZERS: set[ChunkFunction] = set()
_APPEND_EOS: set[ChunkFunction] = set()
_WRAPPED: weakref.WeakKeyDictionary[Preprocessor, Preprocessor] = weakref.WeakKeyDictionary()
_DECLARED: weakref.WeakSet[Preprocessor] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class ChunkCall:
    """What a chunk function that takes `call` is told about one call."""

    seed: int = 0
    # JSON to leave for the next call.
    carry: dict[str, Any] = dataclasses.field(default_factory=dict)
    last: bool = True  # Whether no call follows.


class NeedsTensorFlowError(TaskcacheError):
    """Raised by a known step for features that only seqio's own code can handle."""


def register_chunk_version(
    original: Preprocessor, tokenizes: bool = False, appends_eos: bool = False
) -> Callable[[ChunkFunction], ChunkFunction]:
    """Declares that a chunk function does what a preprocessor does, with the same keywords."""

    def register(function: ChunkFunction) -> ChunkFunction:
        _KNOWN[original] = function
        if tokenizes:
            _TOKENIZERS.add(function)
        if appends_eos:
            _APPEND_EOS.add(function)
        return function

    return register


def chunk_step(function: ChunkFunction) -> Preprocessor:
    """Makes a seqio preprocessor of a chunk function, which may take a `ChunkCall` as `call`."""
    signature = inspect.signature(function)
    seeded = "call" in signature.parameters

    def preprocessor(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        def apply(chunk: Chunk, seed: int) -> Chunk:
            return function(chunk, *args, **kwargs, **({"call": ChunkCall(seed)} if seeded else {}))

        return tf_data.map_chunks(dataset, apply, seeded)

    _, *parameters = (p for p in signature.parameters.values() if p.name != "call")
    dataset = inspect.Parameter("dataset", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    functools.update_wrapper(preprocessor, function)
    shown = signature.replace(parameters=[dataset, *parameters])
    preprocessor.__signature__ = shown  # type: ignore[attr-defined]
    _KNOWN[preprocessor] = function
    return preprocessor


def per_example(step: Preprocessor) -> Preprocessor:
    """Declares that a preprocessor treats each example alone: it may map, filter or multiply them.

    Its input can then be cut anywhere, to cache one large file in parallel or to resume at once.
    A `seqio.map_over_dataset` step is per-example already.
    """

    @functools.wraps(step)
    def declared(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        return step(dataset, *args, **kwargs)

    if isinstance(step, functools.partial):
        return functools.partial(per_example(step.func), *step.args, **step.keywords)
    _DECLARED.add(declared)
    runs_like(declared, step)
    return declared


def runs_like(wrapper: Preprocessor, step: Preprocessor) -> None:
    """Declares that a wrapper treats examples exactly as the foreign step that it wraps."""
    _WRAPPED[wrapper] = step


def function_and_keywords(step: Any) -> tuple[Any, dict[str, Any]]:
    """A function and the keywords bound to it. A user's wrapper stays on: it may do anything."""
    keywords: dict[str, Any] = {}
    while type(step) is functools.partial and not step.args:
        keywords = {**step.keywords, **keywords}
        step = step.func
    return step, keywords


def chunk_function(step: Preprocessor) -> ChunkFunction | None:
    """The function behind a known step, without the step's keywords; None for a foreign step."""
    function, _ = function_and_keywords(step)
    return _KNOWN.get(function) if inspect.isfunction(function) else None


def is_tokenizer(step: Preprocessor) -> bool:
    """Whether the step is one of the spellings of tokenizing."""
    return chunk_function(step) in _TOKENIZERS


def is_per_example(step: Preprocessor) -> bool:
    """Whether the step's input can be cut anywhere."""
    return not may_filter(step) or any(function in _DECLARED for function in _layers(step))


def is_seeded_map(step: Preprocessor) -> bool:
    """Whether seqio hands the step a seed for each example."""
    return any(map(seqio_private.is_seeded_map, _layers(step)))


def is_plain_map(step: Preprocessor) -> bool:
    """Whether the step gives one example for each, and takes no seed."""
    return is_tokenizer(step) or (
        any(map(seqio_private.is_map, _layers(step))) and not is_seeded_map(step)
    )


def keeps_rows(step: Preprocessor) -> bool:
    """Whether the step is known to give one example for each, in the same order."""
    is_rekey = function_and_keywords(step)[0] is seqio.preprocessors.rekey
    return is_rekey or is_tokenizer(step) or any(map(seqio_private.is_map, _layers(step)))


def takes_seed(step: Preprocessor) -> bool:
    """Whether the step is known to be random, or to depend on where its input is cut."""
    function = chunk_function(step)
    return "call" in _parameters(function) if function else is_seeded_map(step)


def _layers(step: Preprocessor) -> Iterator[Preprocessor]:
    function = function_and_keywords(step)[0]
    while inspect.isfunction(function):
        yield function
        function = _WRAPPED.get(function)


def is_opaque(step: Preprocessor) -> bool:
    """Whether the step may read or drop any feature, and not only the output features."""
    return (
        chunk_function(step) is None or function_and_keywords(step)[0] is seqio.preprocessors.rekey
    )


def may_filter(step: Preprocessor) -> bool:
    """Whether the step might leave no example."""
    return chunk_function(step) is None and not any(map(seqio_private.is_map, _layers(step)))


@dataclasses.dataclass(frozen=True)
class Steps:
    """Consecutive preprocessors, with the arguments that seqio passes to those that take them."""

    steps: Sequence[Preprocessor]
    output_features: Mapping[str, seqio.Feature]
    sequence_length: Mapping[str, int] | None = None

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> "Steps":
        return dataclasses.replace(self, steps=self.steps[part])

    @property
    def per_example(self) -> bool:
        """Whether all the steps are."""
        return all(map(is_per_example, self.steps))

    def known_prefix(self, schema: pa.Schema) -> tuple[int, pa.Schema]:
        """How many leading steps run on chunks of this schema, and the schema after them."""
        chunk = chunks.empty(schema)
        for index, function in enumerate(self._chunk_functions):
            if function is None:
                return index, chunk.schema
            try:
                chunk = function(chunk, ChunkCall())
            except NeedsTensorFlowError:
                return index, chunk.schema
        return len(self), chunk.schema

    def run_on_spans(self, outline: Chunk) -> bool:
        """Whether the steps need only the lengths of this empty chunk's sequences."""
        if any(is_opaque(step) or is_tokenizer(step) for step in self.steps):
            return False
        try:
            return self.known_prefix(outline.schema)[0] == len(self)
        except spans.NeedsTokensError:
            return False

    def on_chunk(
        self, chunk: Chunk, seed: int, carried: dict[str, Any] | None = None, last: bool = False
    ) -> Chunk:
        """Applies the steps to one chunk.

        Args:
            chunk: the examples.
            seed: for the random steps.
            carried: what steps left from the chunk before, by step; changed in place. None if this
                chunk stands alone.
            last: whether no chunk follows, so that steps must give up what they carry.
        """
        index = 0
        while index < len(self):
            step_seed = randomness.seed_of(seed, index) >> 8
            stop = index + 1
            if function := self._chunk_functions[index]:
                carry = dict((carried or {}).pop(str(index), {}))
                try:
                    result = function(chunk, ChunkCall(step_seed, carry, last or carried is None))
                except NeedsTensorFlowError:
                    pass
                else:
                    if carry and carried is not None:
                        carried[str(index)] = carry
                    chunk = with_tags(result, chunk) if is_opaque(self.steps[index]) else result
                    index = stop
                    continue
            while stop < len(self) and self._chunk_functions[stop] is None:
                stop += 1
            foreign, key = self[index:stop], (index, chunk.schema)
            apply = functools.partial(foreign.on_dataset, seed=step_seed)
            features = without_tags(chunk)
            traced = self._traced.pop(key, None) or tf_data.Traced(apply, features, step_seed)
            parts = traced(features)
            # Any other step may have taken this chunk's seed.
            if all(map(is_plain_map, foreign.steps)) and not traced.repeats_noise:
                self._traced[key] = traced
            if not parts and not (carried and last):
                return chunk.slice(0, 0)
            # A later step may still have to give up what it carries.
            parts = parts or [chunks.empty(tf_specs.schema_of(traced.element_spec))]
            result = chunks.concat(parts)
            chunk = result if any(map(may_filter, foreign.steps)) else with_tags(result, chunk)
            index = stop
        return chunk

    def on_dataset(self, dataset: tf.data.Dataset, seed: int | None) -> tf.data.Dataset:
        """Applies the steps as seqio does, except that it tokenizes in chunks where it can."""
        with SEED_LOCK, seqio.map_seed_manager(seed):
            for step, function in zip(self.steps, self._chunk_functions, strict=True):
                if function and (is_tokenizer(step) or self._may_add_second_eos(step)):
                    try:
                        dataset = tf_data.map_chunks(
                            dataset, functools.partial(_with_seed, function), seeded=False
                        )
                        continue
                    except (NeedsTensorFlowError, tf_specs.UnchunkableError):
                        pass
                if function:
                    dataset = WithCallsInFlight(dataset, tf_data.CALLS_IN_FLIGHT)
                try:
                    dataset = self._with_arguments(step)(dataset)
                except TypeError as error:
                    if may_filter(step):
                        error.add_note(
                            "A step gets a whole dataset. For one example, use"
                            " @seqio.map_over_dataset."
                        )
                    raise
        return dataset

    def _may_add_second_eos(self, step: Preprocessor) -> bool:
        """Whether seqio's version of a known step may; ours looks at how a document ends."""
        vocabularies = (feature.vocabulary for feature in self.output_features.values())
        is_matching = any(map(markers.matches_special_tokens, vocabularies))
        return is_matching and chunk_function(step) in _APPEND_EOS

    def _with_arguments(self, step: Any) -> Any:
        function, keywords = function_and_keywords(step)
        if seqio_private.is_map(function):
            step = functools.partial(
                seqio_private.with_parallel_calls(function, tf_data.CALLS_IN_FLIGHT), **keywords
            )
        return seqio.utils.add_kwargs_to_transform(
            step, sequence_length=self.sequence_length, output_features=self.output_features
        )

    @functools.cached_property
    def _traced(self) -> dict[tuple[int, pa.Schema], tf_data.Traced]:
        return {}

    @functools.cached_property
    def _chunk_functions(self) -> list[Callable[[Chunk, ChunkCall], Chunk] | None]:
        return [self._bind(step) for step in self.steps]

    def _bind(self, step: Preprocessor) -> Callable[[Chunk, ChunkCall], Chunk] | None:
        function = chunk_function(step)
        if function is None:
            return None
        takes = _parameters(function)
        offered = {"sequence_length": self.sequence_length, "output_features": self.output_features}
        keywords = {
            **{name: value for name, value in offered.items() if name in takes},
            **function_and_keywords(step)[1],
        }
        if "call" in takes:
            return lambda chunk, call: function(chunk, call=call, **keywords)
        return lambda chunk, call: function(chunk, **keywords)


def tags_of(chunk: Chunk) -> dict[str, pa.Array]:
    """The columns `ORIGIN` and `POOL`, as far as the chunk has them."""
    return {name: chunk.column(name) for name in (ORIGIN, POOL) if name in chunk.schema.names}


def origins_of(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    """The chunk's origins, and where those of each example start."""
    origins, levels = chunks.unnest(chunk.column(ORIGIN))
    return origins.to_numpy(), levels[0] if levels else np.arange(chunk.num_rows + 1)


def without_tags(chunk: Chunk) -> Chunk:
    """The chunk's features alone."""
    return chunk.drop_columns(list(tags_of(chunk)))


def with_tags(result: Chunk, given: Chunk) -> Chunk:
    """For steps that made one example of each."""
    is_aligned = result.num_rows == given.num_rows
    return chunks.with_columns(result, tags_of(given)) if is_aligned else result


def _with_seed(function: Callable[[Chunk, ChunkCall], Chunk], chunk: Chunk, seed: int) -> Chunk:
    return function(chunk, ChunkCall(seed))


@functools.cache
def _parameters(function: ChunkFunction) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
