"""Runs consecutive steps on a chunk, or on a dataset."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private, tf_data, tf_specs
from tasks.bridge.descriptions import Preprocessor
from tasks.bridge.tf_private import WithCallsInFlight
from tasks.core import chunks, randomness, spans
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors.steps import (
    ChunkCall,
    NeedsExamplesError,
    NeedsTensorFlowError,
    Trait,
    chunk_function,
    function_and_keywords,
    has_trait,
    is_opaque,
    is_per_example,
    is_plain_map,
    is_tokenizer,
    may_filter,
    name_of,
    parameters_of,
    tags_of,
    with_tags,
    without_tags,
)
from tasks.vocabularies import markers

# `seqio.map_seed_manager` keeps the next seed in a global.
SEED_LOCK = threading.RLock()

_FIRST_PROBE = 16
_PLAIN_PYTHON = (
    "For plain Python on one example, wrap the function in tasks.preprocessors.python_map or"
    " python_filter."
)

# By a step's place and name, how many more examples it got than it gave.
Dropped = collections.Counter[tuple[int, str]]


@dataclasses.dataclass(frozen=True)
class Steps:
    """Consecutive preprocessors, with the arguments that seqio passes to those that take them."""

    steps: Sequence[Preprocessor]
    output_features: Mapping[str, seqio.Feature]
    sequence_length: Mapping[str, int] | None = None
    first_place: int = 0  # Among the steps that these are a slice of.

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: slice) -> "Steps":
        first_place = self.first_place + part.indices(len(self))[0]
        return dataclasses.replace(self, steps=self.steps[part], first_place=first_place)

    @property
    def per_example(self) -> bool:
        """Whether all the steps are."""
        return all(map(is_per_example, self.steps))

    def without_build_steps(self) -> "Steps":
        """For a look at some examples, on which the steps that need the tool have no bearing."""
        kept = [step for step in self.steps if not has_trait(step, Trait.NEEDS_BUILD)]
        return dataclasses.replace(self, steps=kept)

    def known_prefix(self, schema: pa.Schema) -> tuple[int, pa.Schema]:
        """How many leading steps run on chunks of this schema, and the schema after them."""
        chunk = chunks.empty(schema)
        for index, function in enumerate(self._chunk_functions):
            if function is None:
                return index, chunk.schema
            try:
                chunk = function(chunk, ChunkCall())
            except (NeedsTensorFlowError, NeedsExamplesError):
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

    def schema_after(self, examples: Iterable[Chunk]) -> pa.Schema | None:
        """Runs the steps on ever more examples until one comes through. None if none does."""
        count = _FIRST_PROBE
        for chunk in examples:
            while chunk.num_rows:
                first, chunk = chunk.slice(0, min(count, chunk.num_rows)), chunk[count:]
                if (result := self.on_chunk(first, 0)).num_rows:
                    return chunks.features_of(result).schema
                count *= 2
        return None

    def on_chunk(
        self,
        chunk: Chunk,
        seed: int,
        carried: dict[str, Any] | None = None,
        last: bool = False,
        dropped: Dropped | None = None,
    ) -> Chunk:
        """Applies the steps to one chunk. An empty result may have any features.

        Args:
            chunk: the examples.
            seed: for the random steps.
            carried: what steps left from the chunk before, by step; changed in place. None if this
                chunk stands alone.
            last: whether no chunk follows, so that steps must give up what they carry.
            dropped: counts what the steps that may filter drop.
        """
        index = 0
        while index < len(self):
            step_seed, count = randomness.seed_of(seed, index) >> 8, chunk.num_rows
            try:
                result, stop = self._next_steps(index, chunk, step_seed, carried, last)
            except NeedsExamplesError:
                result, stop = None, index + 1
            if dropped is not None:
                self[index:stop].count_dropped(count - (len(result) if result else 0), dropped)
            if result is None:
                # A later step may still have to give up what it carries.
                waiting = [int(key) for key in carried or () if last and int(key) >= stop]
                result, stop = pa.record_batch(tags_of(chunk[:0])), min(waiting, default=len(self))
            chunk, index = result, stop
        return chunk

    def count_dropped(self, count: int, dropped: Dropped) -> None:
        """Puts `count` down to those of these steps that may filter."""
        if names := [name_of(step) for step in self.steps if may_filter(step)]:
            dropped[self.first_place, " and ".join(names)] += count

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
                dataset = self._applied(step, dataset)
        return dataset

    def _next_steps(
        self, index: int, chunk: Chunk, seed: int, carried: dict[str, Any] | None, last: bool
    ) -> tuple[Chunk | None, int]:
        """Runs one known step, or all foreign ones up to the next. Also tells where they end."""
        stop = index + 1
        if function := self._chunk_functions[index]:
            carry = dict((carried or {}).pop(str(index), {}))
            try:
                result = function(chunk, ChunkCall(seed, carry, last or carried is None))
            except NeedsTensorFlowError:
                pass
            else:
                if carry and carried is not None:
                    carried[str(index)] = carry
                return with_tags(result, chunk) if is_opaque(self.steps[index]) else result, stop
        while stop < len(self) and self._chunk_functions[stop] is None:
            stop += 1
        foreign, key = self[index:stop], (index, chunk.schema)
        apply = functools.partial(foreign.on_dataset, seed=seed)
        features = without_tags(chunk)
        traced = self._traced.pop(key, None) or tf_data.Traced(apply, features, seed)
        parts = traced(features)
        # Any other step may have taken this chunk's seed.
        if all(map(is_plain_map, foreign.steps)) and not traced.repeats_noise:
            self._traced[key] = traced
        if not parts:
            return None, stop
        result = chunks.concat(parts)
        return result if any(map(may_filter, foreign.steps)) else with_tags(result, chunk), stop

    def _applied(self, step: Preprocessor, dataset: tf.data.Dataset) -> tf.data.Dataset:
        mistake = TaskcacheError(
            f"The step '{name_of(step)}' gets a whole tf.data dataset, and must return one.",
            remedy=f"{_PLAIN_PYTHON} For TensorFlow ops, use @seqio.map_over_dataset.",
        )
        try:
            result = self._with_arguments(step)(dataset)
        except (TypeError, AttributeError) as error:
            if "Dataset'" in str(error):
                raise mistake from error
            if chunk_function(step) is None:
                error.add_note(_PLAIN_PYTHON)
            raise
        if not isinstance(result, tf.data.Dataset):
            raise mistake
        return result

    def _may_add_second_eos(self, step: Preprocessor) -> bool:
        """Whether seqio's version of a known step may; ours looks at how a document ends."""
        vocabularies = (feature.vocabulary for feature in self.output_features.values())
        is_matching = any(map(markers.matches_special_tokens, vocabularies))
        return is_matching and has_trait(step, Trait.APPENDS_EOS)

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
        takes = parameters_of(function)
        offered = {"sequence_length": self.sequence_length, "output_features": self.output_features}
        keywords = {
            **{name: value for name, value in offered.items() if name in takes},
            **function_and_keywords(step)[1],
        }
        if "call" in takes:
            return lambda chunk, call: function(chunk, call=call, **keywords)
        return lambda chunk, call: function(chunk, **keywords)


def _with_seed(function: Callable[[Chunk, ChunkCall], Chunk], chunk: Chunk, seed: int) -> Chunk:
    return function(chunk, ChunkCall(seed))
