"""Shows each task's first examples as the model would get them. It writes nothing."""

import itertools
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
from absl import flags

from cache_tool import lengths, selection, summary
from cache_tool.building import dropping
from cache_tool.building.failures import locating_errors
from cache_tool.setup import Setup
from tasks.core.chunks import LOSS_MASK
from tasks.preprocessors.loss_masks import has_mask
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.reading.pipeline import Pipeline
from tasks.reading.request import Request
from tasks.staleness import definition
from tasks.vocabularies import markers, sentinels
from tasks.vocabularies.hugging_face import HuggingFace

_DEFAULT_LENGTH = "512"
_SHOWN_IDS, _SHOWN_CHARACTERS = 40, 300


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Reads the sources, in their own order."""
    tasks = selection.select(values.tasks, values.excluded_tasks).tasks
    features = {
        name for task in tasks for name, feature in task.output_features.items() if feature.rank
    }
    sequence_length = lengths.parse([_DEFAULT_LENGTH, *values.sequence_length], features)
    for task in tasks:
        split = values.split or ("train" if "train" in task.splits else next(iter(task.splits)))
        with locating_errors(task.name, split):
            pipeline = Pipeline(
                task, Request(sequence_length, split, shuffle=False, is_preview=True)
            )
            with definition.leaving_no_state(task):
                dataset = pipeline.dataset(seed=0 if pipeline.route.input_schema else None)
                examples = list(dataset.take(values.examples))
        if not examples:
            print(f"{task.name} ({split}) has no examples\n")
        for line in summary.vocabulary_lines([task]):
            print(line)
        for number, example in enumerate(examples, 1):
            print(f"{task.name} ({split}), example {number}")
            mask = example.pop(LOSS_MASK) if has_mask(task.output_features) else None
            for name, value in sorted(example.items()):
                _show(name, value, task.output_features.get(name))
            if mask is not None:
                vocabulary = task.output_features["targets"].vocabulary
                _show_trained(
                    vocabulary, example["targets"].numpy().tolist(), mask.numpy().tolist()
                )
            print()
        with locating_errors(task.name, split):
            for step in dropping.in_first_examples(task, split):
                _show_dropped(f"{task.name} ({split})", step)


def _show_trained(vocabulary: seqio.Vocabulary, ids: list[int], mask: list[int]) -> None:
    print(f"  {LOSS_MASK}: {sum(mask):,} tokens are trained on")
    for is_trained, run in itertools.groupby(zip(mask, ids, strict=True), lambda pair: pair[0]):
        text = repr(_text(vocabulary, [token for _, token in run], with_special=True))
        if len(text) > _SHOWN_CHARACTERS:  # Its two ends show where the mask changes.
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        print(f"    {'trained:' if is_trained else 'no loss:'} {text}")


def _show_dropped(label: str, step: dropping.StepTrial) -> None:
    print(f"{label}: {step.name} dropped {step.dropped:,} of the first {step.given:,} examples")
    for place, example in step.examples:
        print(f"  {place or 'an example'}")
        for name, value in example.items():
            print(f"    {name}: {_short(value)}")
    print()


def _show(name: str, value: Any, feature: seqio.Feature | None) -> None:
    vocabulary: Any = feature and feature.vocabulary
    if isinstance(value, tf.RaggedTensor):
        value = value.to_list()
    elif isinstance(value, tf.Tensor):
        value = value.numpy()
    is_ids = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i"
    if not is_ids or not feature or isinstance(vocabulary, seqio.PassThroughVocabulary):
        if isinstance(value, bytes):
            text = value.decode(errors="replace")
        else:
            text = np.asarray(value, object).tolist()
        if text != "" or not name.endswith(PRETOKENIZED):
            print(f"  {name}: {_short(text)}")
        return
    ids, more = value[:_SHOWN_IDS].tolist(), " ..." if len(value) > _SHOWN_IDS else ""
    print(f"  {name}: {len(value):,} tokens")
    print(f"    text:   {_short(_text(vocabulary, value.tolist(), not feature.add_eos))}")
    print(f"    tokens: {' '.join(map(repr, _pieces(vocabulary, ids)))}{more}")
    print(f"    ids:    {' '.join(map(str, ids))}{more}")


def _text(vocabulary: seqio.Vocabulary, ids: list[int], with_special: bool) -> str:
    """With the sentinels and unknown tokens, which decoding may leave out."""
    size = vocabulary.vocab_size
    marks = {
        size - 1 - place: f"<extra_id_{place}>" for place in range(sentinels.count_in(vocabulary))
    }
    marks |= {} if vocabulary.unk_id is None else {vocabulary.unk_id: "<unk>"}
    if with_special and isinstance(vocabulary, HuggingFace):
        marks |= {vocabulary.file.ids[token]: token for token in vocabulary.special_spellings}
    runs = itertools.groupby(ids, marks.get)
    return "".join(mark * len([*run]) if mark else vocabulary.decode([*run]) for mark, run in runs)


def _short(value: Any) -> str:
    """With `repr`, so that the data's control characters do not reach the terminal."""
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + " ..."


def _pieces(vocabulary: seqio.Vocabulary, ids: list[int]) -> list[str]:
    def decoded(token_id: int) -> str:
        if token_id == vocabulary.eos_id:
            return "<eos>"
        return vocabulary.decode([token_id]) or f"<{token_id}>"

    return [markers.piece_of(vocabulary, token_id) or decoded(token_id) for token_id in ids]
