"""Works out the output features of a task that was given only a vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from tasks import chunks, tf_data, tf_specs
from tasks.cache import features as cached_features
from tasks.cache import lookup
from tasks.errors import TaskcacheError
from tasks.migrations import first_release
from tasks.preprocessors import objectives, steps
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.sources.base import FileSource
from tasks.sources.tfds import Tfds

_USUAL = ("inputs", "targets")


def infer(
    task: seqio.Task, vocabulary: seqio.Vocabulary | None, names: Sequence[str] | None, opens_old_caches: bool = True
) -> dict[str, Any]:
    """A feature for each of `names`; by default for the text that reaches the tokenizer.

    That is `inputs` and `targets` if there is either, and otherwise the one string. The numbers
    that one of our sources declares are output features too, and need no vocabulary.
    """
    before, after = steps.around_cache(task)
    numbers: dict[str, Any] = {}
    if names is None or isinstance(task.source, FileSource):
        spec = _spec_at_tokenizer(task, [*before, *after], vocabulary) if names is None else _source_spec(task)
        texts = [name for name, part in spec.items() if getattr(part, "dtype", None) == tf.string]
        numbers = {
            name: seqio.ContinuousFeature(dtype=part.dtype, rank=part.shape.rank)
            for name, part in spec.items()
            if name not in texts and isinstance(task.source, FileSource) and name in _source_spec(task)
        }
        if names is None:
            usual = [name for name in _USUAL if name in spec and name not in numbers]
            names = usual or (texts if vocabulary or not numbers else [])
            if (
                not usual
                and len(names) > 1
                and not (opens_old_caches and first_release.tokenized_every_string(task.name, texts))
            ):
                raise TaskcacheError(
                    f"Task '{task.name}' has the strings {texts}, and none is 'inputs' or"
                    " 'targets'. Name the text 'targets', or list those to tokenize, as"
                    f" output_features={texts[-1:]}."
                )
            if "targets" in names and any(map(objectives.makes_inputs, [*before, *after])):
                names = [*names, "inputs"]
        else:
            numbers = {name: numbers[name] for name in names if name in numbers}
    tokenized = [name for name in names if name not in numbers]
    if vocabulary is None and tokenized:
        raise TaskcacheError(
            f"Task '{task.name}' has no vocabulary for {tokenized}."
            " Give it vocabulary='bytes', a .model or tokenizer.json file, or a Hugging Face model's name."
        )
    if not names and not numbers:
        raise TaskcacheError(f"Task '{task.name}' has no text to tokenize. Give it output_features.")
    return {**numbers, **{name: seqio.Feature(vocabulary) for name in tokenized}}


def _source_spec(task: seqio.Task) -> dict[str, tf.TypeSpec]:
    try:
        return tf_specs.spec_of(task.source.schema)
    except TaskcacheError as error:
        return _cached_spec(task, error)


def _spec_at_tokenizer(
    task: seqio.Task, all_steps: list[steps.Preprocessor], vocabulary: seqio.Vocabulary | None
) -> Mapping[str, Any]:
    stop = next((index for index, step in enumerate(all_steps) if steps.is_tokenizer(step)), len(all_steps))
    guess = {"targets": seqio.Feature(vocabulary)} if vocabulary else {}
    # Steps that need lengths come after any that make text.
    leading = [step for step in all_steps[:stop] if not objectives.makes_inputs(step)]
    head = steps.Steps(leading, guess)
    source, is_last = task.source, vocabulary is not None and stop == len(all_steps)
    try:
        if isinstance(source, FileSource):
            count, schema = head.known_prefix(source.schema)
            dataset = None if count == len(head) else tf_data.from_chunk(chunks.empty(source.schema))
        elif isinstance(source, Tfds) and source.columns:
            dataset = tf_data.from_chunk(chunks.empty(source.columns.schema))
        else:
            dataset = source.get_dataset(split=next(iter(source.splits)), shuffle=False)
    except (ValueError, tf.errors.OpError) as error:
        return _cached_spec(task, error)
    spec = tf_specs.spec_of(schema) if dataset is None else head.on_dataset(dataset, 0).element_spec
    return _checked(task, spec, is_last) if isinstance(spec, Mapping) else {}


def _checked(task: seqio.Task, spec: Mapping[str, Any], is_last: bool) -> Mapping[str, Any]:
    """`is_last` says that the task has a vocabulary, and that no step follows."""
    if is_last and getattr(spec.get("targets"), "dtype", None) == tf.string:
        raise TaskcacheError(f"No step of '{task.name}' tokenizes 'targets'. Add seqio.preprocessors.tokenize.")
    for name, other in (_USUAL, _USUAL[::-1]):
        if other in spec and name not in spec and name[:-1] in spec:
            raise TaskcacheError(
                f"Task '{task.name}' has '{other}' and '{name[:-1]}', which would be left out of its output features."
                f" Name it '{name}', or give output_features."
            )
    return spec


def _cached_spec(task: seqio.Task, error: Exception) -> dict[str, tf.TypeSpec]:
    """On a training host without the raw files, the cache tells what the source gave."""
    cache = next(lookup.complete_caches(task.name, lookup.folders()), None)
    if cache is None:
        raise TaskcacheError(f"Task '{task.name}': {error}") from None
    spec = tf_specs.spec_of(cached_features.schema_of(cache.info(cache.splits[0])))
    texts = {name.removesuffix(PRETOKENIZED): spec.pop(name) for name in list(spec) if name.endswith(PRETOKENIZED)}
    return {**spec, **texts}
