"""Works out the output features of a task that was given only a vocabulary."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from tasks.bridge import tf_data, tf_specs
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import features as cached_features
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK
from tasks.core.splits import default_split
from tasks.errors import TaskcacheError
from tasks.migrations import first_release
from tasks.preprocessors import objectives, python_steps, running, steps
from tasks.preprocessors.given_ids import check_ids
from tasks.preprocessors.loss_masks import LossMask
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.reading import finding
from tasks.reading.stream import no_examples
from tasks.reading.unindexed import SourcePieces
from tasks.reading.windows import line_text
from tasks.sources.base import FileSource
from tasks.sources.chat import Chat
from tasks.sources.files import NoFilesError
from tasks.sources.tfds import Tfds
from tasks.staleness import definition

_USUAL = ("inputs", "targets")
_PIECE_BYTES = 256 << 10


def infer(
    task: TaskDescription, vocabulary: seqio.Vocabulary | None, names: Sequence[str] | None
) -> dict[str, Any]:
    """A feature for each of `names`; by default for the text that reaches the tokenizer.

    That is `inputs` and `targets` if there is either, and otherwise the one string. The numbers
    that one of our sources declares are output features too, and need no vocabulary.
    """
    if isinstance(task.source, Chat):
        return {"targets": seqio.Feature(vocabulary, add_eos=False), LOSS_MASK: LossMask()}
    if names is None:
        with definition.leaving_no_state(task):
            spec = _spec_at_tokenizer(task, vocabulary)
            numbers = _declared_numbers(task, spec)
        names = _default_names(task, spec, numbers, vocabulary)
    elif isinstance(task.source, FileSource):
        numbers = _declared_numbers(task, _source_spec(task))
        numbers = {name: numbers[name] for name in names if name in numbers}
    else:
        numbers = {}
    tokenized = [name for name in names if name not in numbers]
    if vocabulary is None and tokenized:
        raise TaskcacheError(
            f"It has no vocabulary for {tokenized}. Give it vocabulary='bytes', a .model or"
            " tokenizer.json file, or a Hugging Face model's name.",
            task=task.name,
        )
    if not names and not numbers:
        raise TaskcacheError("It has no text to tokenize. Give it output_features.", task=task.name)
    return {**numbers, **{name: seqio.Feature(vocabulary) for name in tokenized}}


def check_strings_were_chosen(task: TaskDescription) -> None:
    """Raises if several strings are tokenized only because a cache of 0.1.0 has them so."""
    features = task.output_features
    strings = [name for name in features if not isinstance(features[name], seqio.ContinuousFeature)]
    if task.has_default_features and len(strings) > 1 and features.keys().isdisjoint(_USUAL):
        raise _several_strings(task, strings)


def _declared_numbers(task: TaskDescription, spec: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a provider are required. Typed columns and a Python step's merely come along."""
    is_ours = isinstance(task.source, FileSource)
    is_typed = is_ours and bool(task.source.feature_types)
    has_map = any(map(python_steps.is_map, _leading_steps(task)))
    numbers = {}
    for name, part in spec.items():
        if _is_text(part) or not (has_map or (is_ours and name in _source_spec(task))):
            continue
        are_ids = name in _USUAL and part.dtype.is_integer and part.shape.rank == 1
        if name == LOSS_MASK and (is_typed or has_map):
            numbers[name] = _loss_mask(task, spec)
        elif not (are_ids and (is_typed or has_map) and task.original.vocabulary):
            required = name in _USUAL or not (is_typed or has_map)
            numbers[name] = seqio.ContinuousFeature(
                required=required, dtype=part.dtype, rank=part.shape.rank
            )
    return numbers


def _loss_mask(task: TaskDescription, spec: Mapping[str, Any]) -> LossMask:
    ids = tf.TensorSpec([None], tf.int32)
    if "inputs" in spec or not spec[LOSS_MASK] == spec.get("targets") == ids:
        raise TaskcacheError(
            f"With a '{LOSS_MASK}', both that and 'targets' must be lists of whole numbers, and"
            " there can be no 'inputs'.",
            task=task.name,
        )
    return LossMask()


def _default_names(
    task: TaskDescription,
    spec: Mapping[str, Any],
    numbers: Mapping[str, Any],
    vocabulary: seqio.Vocabulary | None,
) -> list[str]:
    if usual := [name for name in _USUAL if name in spec and name not in numbers]:
        all_steps = [*task.steps_before_cache, *task.steps_after_cache]
        makes_inputs = "targets" in usual and any(map(objectives.makes_inputs, all_steps))
        return [*usual, "inputs"] if makes_inputs else usual
    if numbers and vocabulary is None:
        return []
    strings = [name for name, part in spec.items() if _is_text(part)]
    caches = finding.latest_caches(task.name)
    if len(strings) > 1 and not first_release.tokenized_every_string(caches, strings):
        raise _several_strings(task, strings)
    return strings


def _several_strings(task: TaskDescription, strings: list[str]) -> TaskcacheError:
    return TaskcacheError(
        f"It has the strings {strings}, and none is 'inputs' or 'targets'.",
        remedy=(
            f"Name the text 'targets', or list what to tokenize: output_features={strings[-1:]}."
        ),
        task=task.name,
    )


def _is_text(spec: Any) -> bool:
    return getattr(spec, "dtype", None) == tf.string


def _source_spec(task: TaskDescription) -> dict[str, tf.TypeSpec]:
    try:
        return tf_specs.spec_of(task.source.schema)
    except TaskcacheError as error:
        return _cached_spec(task, error)


def _leading_steps(task: TaskDescription) -> list[steps.Preprocessor]:
    """Those before the tokenizer, but for the ones that need the features or their lengths."""
    all_steps = [*task.steps_before_cache, *task.steps_after_cache]
    leading = itertools.takewhile(lambda step: not steps.is_tokenizer(step), all_steps)
    own = (step for step in leading if steps.function_and_keywords(step)[0] is not check_ids)
    return [step for step in own if not objectives.makes_inputs(step)]


def _spec_of_examples(task: TaskDescription, head: running.Steps) -> Mapping[str, Any]:
    """Only running a Python step tells what it makes. A cache of the same steps spares that."""
    tokenizes_first = any(map(steps.is_tokenizer, task.steps_before_cache))
    for cache in finding.latest_caches(task.name) if tokenizes_first else ():
        recorded = cache.manifest.fingerprint if isinstance(cache, Build) else {}
        if recorded.get("text_hash") == definition.text_hash(task):
            return _spec_in(cache)
    split, source = default_split(task.splits), task.source
    try:
        if not isinstance(source, FileSource) or not head.per_example:
            return head.on_dataset(source.get_dataset(split=split, shuffle=False), 0).element_spec
        pieces = SourcePieces(source, split, source.find_files(split), _PIECE_BYTES)
    except (NoFilesError, tf.errors.NotFoundError) as error:
        return _cached_spec(task, error)
    examples = (chunk for piece in range(pieces.count) for chunk in pieces.read(piece))
    with python_steps.naming_the_example(functools.partial(line_text, pieces.origins)):
        if (schema := head.schema_after(examples)) is None:
            raise no_examples(task.name)
    return tf_specs.spec_of(schema)


def _spec_at_tokenizer(
    task: TaskDescription, vocabulary: seqio.Vocabulary | None
) -> Mapping[str, Any]:
    guess = {"targets": seqio.Feature(vocabulary)} if vocabulary else {}
    head = running.Steps(_leading_steps(task), guess).without_build_steps()
    all_steps = [*task.steps_before_cache, *task.steps_after_cache]
    source, is_last = task.source, bool(vocabulary) and not any(map(steps.is_tokenizer, all_steps))
    if any(map(python_steps.is_map, head.steps)):
        return _checked(task, _spec_of_examples(task, head), is_last)
    try:
        if isinstance(source, FileSource):
            count, schema = head.known_prefix(source.schema)
            dataset = (
                None if count == len(head) else tf_data.from_chunk(chunks.empty(source.schema))
            )
        elif isinstance(source, Tfds) and source.columns:
            dataset = tf_data.from_chunk(chunks.empty(source.columns.schema))
        else:
            dataset = source.get_dataset(split=next(iter(source.splits)), shuffle=False)
    except (ValueError, tf.errors.OpError) as error:
        return _cached_spec(task, error)
    spec = tf_specs.spec_of(schema) if dataset is None else head.on_dataset(dataset, 0).element_spec
    return _checked(task, spec, is_last) if isinstance(spec, Mapping) else {}


def _checked(task: TaskDescription, spec: Mapping[str, Any], is_last: bool) -> Mapping[str, Any]:
    """`is_last` says that the task has a vocabulary, and that no step follows."""
    if is_last and _is_text(spec.get("targets")):
        raise TaskcacheError(
            "No step tokenizes 'targets'. Add seqio.preprocessors.tokenize.", task=task.name
        )
    for name, other in (_USUAL, _USUAL[::-1]):
        if other in spec and name not in spec and name[:-1] in spec:
            raise TaskcacheError(
                f"It has '{other}' and '{name[:-1]}', which would be left out of its output"
                f" features. Name it '{name}', or give output_features.",
                task=task.name,
            )
    return spec


def _cached_spec(task: TaskDescription, error: Exception) -> dict[str, tf.TypeSpec]:
    """On a training host without the raw files, the cache tells what the source gave."""
    cache = next(finding.latest_caches(task.name), None)
    if cache is None:
        raise TaskcacheError(str(error), task=task.name) from None
    return _spec_in(cache)


def _spec_in(cache: Cache) -> dict[str, tf.TypeSpec]:
    spec = tf_specs.spec_of(cached_features.schema_of(cache.info(cache.splits[0])))
    texts = {
        name.removesuffix(PRETOKENIZED): spec.pop(name)
        for name in list(spec)
        if name.endswith(PRETOKENIZED)
    }
    return {**spec, **texts}
