"""Works out the output features of a task that was given only a vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from tasks.bridge import tf_data, tf_specs
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import features as cached_features
from tasks.core import chunks
from tasks.errors import TaskcacheError
from tasks.migrations import first_release
from tasks.preprocessors import objectives, steps
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.reading import finding
from tasks.sources.base import FileSource
from tasks.sources.tfds import Tfds
from tasks.staleness import definition

_USUAL = ("inputs", "targets")


def infer(
    task: TaskDescription, vocabulary: seqio.Vocabulary | None, names: Sequence[str] | None
) -> dict[str, Any]:
    """A feature for each of `names`; by default for the text that reaches the tokenizer.

    That is `inputs` and `targets` if there is either, and otherwise the one string. The numbers
    that one of our sources declares are output features too, and need no vocabulary.
    """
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
    if not isinstance(task.source, FileSource):
        return {}
    return {
        name: seqio.ContinuousFeature(dtype=part.dtype, rank=part.shape.rank)
        for name, part in spec.items()
        if not _is_text(part) and name in _source_spec(task)
    }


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


def _spec_at_tokenizer(
    task: TaskDescription, vocabulary: seqio.Vocabulary | None
) -> Mapping[str, Any]:
    all_steps = [*task.steps_before_cache, *task.steps_after_cache]
    stop = next(
        (index for index, step in enumerate(all_steps) if steps.is_tokenizer(step)), len(all_steps)
    )
    guess = {"targets": seqio.Feature(vocabulary)} if vocabulary else {}
    # Steps that need lengths come after any that make text.
    leading = [step for step in all_steps[:stop] if not objectives.makes_inputs(step)]
    head = steps.Steps(leading, guess)
    source, is_last = task.source, vocabulary is not None and stop == len(all_steps)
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
    spec = tf_specs.spec_of(cached_features.schema_of(cache.info(cache.splits[0])))
    texts = {
        name.removesuffix(PRETOKENIZED): spec.pop(name)
        for name in list(spec)
        if name.endswith(PRETOKENIZED)
    }
    return {**spec, **texts}
