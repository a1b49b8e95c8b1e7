"""Tells the kinds of preprocessor apart.

A *known* step has a function that does its work on a whole chunk. Any other seqio preprocessor
is *foreign*, and sees one example at a time through tf.data. A foreign step is *per-example* if
it treats each example alone, so that the data can be cut anywhere; others may skip, batch or
deduplicate, and must see their input whole and in order.
"""

import dataclasses
import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge import seqio_private, tf_data, tf_specs
from tasks.bridge.descriptions import Preprocessor
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError

ChunkFunction = Callable[..., Chunk]
_Maker = TypeVar("_Maker", bound=Callable[..., Preprocessor])

# *Tags* are columns that follow an example through the steps. Foreign steps never see them. They
# are gone after a step that does not tell which example it made of which.
ORIGIN = "\0origin"  # Where it came from. A window of joined documents has a list.
POOL = "\0pool"  # Examples are shuffled among those with the same number.

_KNOWN: dict[Preprocessor, ChunkFunction] = {}
_TRAITS: dict[ChunkFunction, "Trait"] = {}
_MAKERS: dict[Preprocessor, Callable[..., Preprocessor]] = {}
_WRAPPED: weakref.WeakKeyDictionary[Preprocessor, Preprocessor] = weakref.WeakKeyDictionary()
_DECLARED: weakref.WeakSet[Preprocessor] = weakref.WeakSet()


class Trait(enum.Flag):
    """What there is to know of a known step."""

    NONE = 0
    TOKENIZES = enum.auto()
    APPENDS_EOS = enum.auto()
    FILTERS = enum.auto()
    RUNS_PYTHON = enum.auto()  # A function of the user's, which is its keyword `function`.
    NEEDS_BUILD = enum.auto()  # Only the tool can run it.


@dataclasses.dataclass(frozen=True)
class ChunkCall:
    """What a chunk function that takes `call` is told about one call."""

    seed: int = 0
    # JSON to leave for the next call.
    carry: dict[str, Any] = dataclasses.field(default_factory=dict)
    last: bool = True  # Whether no call follows.


class NeedsTensorFlowError(TaskcacheError):
    """Raised by a known step for features that only seqio's own code can handle."""


class NeedsExamplesError(Exception):
    """Raised for an empty chunk by a known step whose features only an example can tell."""


def register_chunk_version(
    original: Preprocessor, traits: Trait = Trait.NONE
) -> Callable[[ChunkFunction], ChunkFunction]:
    """Declares that a chunk function does what a preprocessor does, with the same keywords."""

    def register(function: ChunkFunction) -> ChunkFunction:
        _KNOWN[original], _TRAITS[function] = function, traits
        return function

    return register


def with_traits(traits: Trait) -> Callable[[ChunkFunction], ChunkFunction]:
    """Put it below `chunk_step`."""

    def register(function: ChunkFunction) -> ChunkFunction:
        _TRAITS[function] = traits
        return function

    return register


def makes(step: Preprocessor) -> Callable[[_Maker], _Maker]:
    """Declares that a function returns this step, with its own arguments as keywords."""

    def register(maker: _Maker) -> _Maker:
        _MAKERS[step] = maker
        return maker

    return register


def maker_of(step: Preprocessor) -> Callable[..., Preprocessor] | None:
    """The public function that made a step, if any did."""
    return _MAKERS.get(function_and_keywords(step)[0]) if chunk_function(step) else None


def is_maker(value: Any) -> bool:
    """Whether this must be called to give a step."""
    return any(function_and_keywords(value)[0] is maker for maker in _MAKERS.values())


def chunk_step(function: ChunkFunction) -> Preprocessor:
    """Makes a seqio preprocessor of a chunk function, which may take a `ChunkCall` as `call`."""
    signature = inspect.signature(function)
    seeded = "call" in signature.parameters

    def preprocessor(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        def apply(chunk: Chunk, seed: int) -> Chunk:
            return function(chunk, *args, **kwargs, **({"call": ChunkCall(seed)} if seeded else {}))

        if has_trait(preprocessor, Trait.NEEDS_BUILD):
            raise needs_cache(preprocessor)
        schema = tf_specs.schema_of(dataset.element_spec)
        try:
            result = apply(chunks.empty(schema), 0).schema
        except NeedsExamplesError:
            first = next(tf_data.to_chunks(tf_data.on_own_threads(dataset)), None)
            result = schema if first is None else apply(first, 0).schema
        return tf_data.map_chunks(dataset, apply, seeded, result)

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
    return has_trait(step, Trait.TOKENIZES)


def has_trait(step: Preprocessor, trait: Trait) -> bool:
    """False for a foreign step."""
    function = chunk_function(step)
    return function is not None and trait in _TRAITS.get(function, Trait.NONE)


def runs_user_code(step: Preprocessor) -> bool:
    """Whether the step is foreign, or calls a function of the user's."""
    return chunk_function(step) is None or has_trait(step, Trait.RUNS_PYTHON)


def name_of(step: Any) -> str:
    """What messages call a step."""
    if has_trait(step, Trait.RUNS_PYTHON):
        step = function_and_keywords(step)[1]["function"]
    named = maker_of(step) or function_and_keywords(step)[0]
    return seqio.utils.function_name(named) or type(named).__name__


def needs_cache(step: Preprocessor, task: str | None = None) -> TaskcacheError:
    """The error for a step that was reached outside a build."""
    return TaskcacheError(
        f"The step '{name_of(step)}' runs only when the task is cached.",
        remedy="Put it before the cache, run python -m cache_tool, and read with use_cached=True.",
        task=task,
    )


def is_per_example(step: Preprocessor) -> bool:
    """Whether the step's input can be cut anywhere."""
    is_declared = any(function in _DECLARED for function in _layers(step))
    return bool(chunk_function(step)) or not may_filter(step) or is_declared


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
    is_python_map = has_trait(step, Trait.RUNS_PYTHON) and not may_filter(step)
    return (
        is_rekey
        or is_python_map
        or is_tokenizer(step)
        or any(map(seqio_private.is_map, _layers(step)))
    )


def takes_seed(step: Preprocessor) -> bool:
    """Whether the step is known to be random, or to depend on where its input is cut."""
    function = chunk_function(step)
    return "call" in parameters_of(function) if function else is_seeded_map(step)


def _layers(step: Preprocessor) -> Iterator[Preprocessor]:
    function = function_and_keywords(step)[0]
    while inspect.isfunction(function):
        yield function
        function = _WRAPPED.get(function)


def is_opaque(step: Preprocessor) -> bool:
    """Whether the step may read or drop any feature, and not only the output features."""
    return runs_user_code(step) or function_and_keywords(step)[0] is seqio.preprocessors.rekey


def may_filter(step: Preprocessor) -> bool:
    """Whether the step might leave no example."""
    if chunk_function(step):
        # One that takes `skip` would otherwise raise.
        return has_trait(step, Trait.FILTERS) and function_and_keywords(step)[1].get("skip", True)
    return not any(map(seqio_private.is_map, _layers(step)))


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


@functools.cache
def parameters_of(function: ChunkFunction) -> frozenset[str]:
    """The names of its parameters."""
    return frozenset(inspect.signature(function).parameters)
