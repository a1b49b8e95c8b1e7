"""The output features of a mixture, and how a task's examples are made to have them."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks.bridge.descriptions import TaskDescription
from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors.loss_masks import LossMask, has_mask
from tasks.preprocessors.tokens import PRETOKENIZED, is_extra

Features = Mapping[str, seqio.Feature]


def united(by_task: Iterable[Features]) -> dict[str, seqio.Feature]:
    """Every feature that some task has. It loads no vocabulary."""
    return dict(sorted(collections.ChainMap(*map(dict, by_task)).items()))


def without_odd_extras(by_task: Mapping[str, Features]) -> dict[str, Features]:
    """Without the typed columns that some of the tasks lack, such as a score."""
    shared = set.intersection(*map(set, by_task.values()))
    return {
        task: {name: each for name, each in own.items() if name in shared or not is_extra(each)}
        for task, own in by_task.items()
    }


def required_by(tasks: Iterable[TaskDescription]) -> dict[str, Features]:
    """By task, the features that it is sure to make."""
    return {
        task.name: {name: f for name, f in task.output_features.items() if f.required}
        for task in tasks
    }


def check(mixture: str, by_task: Mapping[str, Features]) -> None:
    """Raises unless the tasks have the same features. Some may lack `inputs` or a loss mask."""
    owners = {name: task for task in reversed(list(by_task)) for name in by_task[task]}
    for task, own in by_task.items():
        for name, owner in owners.items():
            first, feature = by_task[owner][name], own.get(name)
            if feature is None:
                is_filled = isinstance(first, LossMask) or (name == "inputs" and first.rank == 1)
                if is_filled and "targets" in own:
                    continue
                problem = f"'{owner}' has the feature '{name}' and '{task}' does not"
            elif isinstance(feature, LossMask) != isinstance(first, LossMask):
                problem = f"'{name}' is a loss mask in only one of '{task}' and '{owner}'"
            elif (
                feature.vocabulary is not first.vocabulary
                and feature.vocabulary != first.vocabulary
            ):
                problem = (
                    f"'{task}' and '{owner}' have different vocabularies for '{name}':"
                    f" {feature.vocabulary} and {first.vocabulary}"
                )
            elif (feature.dtype, feature.rank) != (first.dtype, first.rank):
                problem = f"'{task}' and '{owner}' have different types or ranks for '{name}'"
            else:
                continue
            raise TaskcacheError(f"In mixture '{mixture}', {problem}.")


def filler(feature: seqio.Feature) -> np.ndarray:
    """The `inputs` of a targets-only example: what an empty text would give.

    With no id at all, seqio's packer would number the segments of `inputs` and `targets`
    differently.
    """
    eos_id = feature.vocabulary.eos_id
    return np.array(
        [] if eos_id is None or not feature.add_eos else [eos_id], feature.dtype.as_numpy_dtype
    )


def conform(chunk: Chunk, own: Features, features: Features, keep: Collection[str] | None) -> Chunk:
    """A chunk of a task that makes the features `own`, with the mixture's alone, by name."""
    columns = {
        name: column
        for name, column in chunks.columns_of(chunk).items()
        if keep is None or name in keep
    }
    if "inputs" in features and "inputs" not in own:
        ids = filler(features["inputs"])
        columns["inputs"] = chunks.from_rows(
            np.tile(ids, chunk.num_rows), np.arange(chunk.num_rows + 1) * len(ids)
        )
        if "targets" + PRETOKENIZED in columns:
            columns["inputs" + PRETOKENIZED] = pa.repeat(
                pa.scalar(b"", chunks.TEXT), chunk.num_rows
            )
    if has_mask(features) and not has_mask(own):
        columns[LOSS_MASK] = chunks.filled_like(columns["targets"], 1)
    return pa.record_batch(dict(sorted(columns.items())))


def conform_example(
    example: Mapping[str, Any], own: Features, features: Features, keep: Collection[str] | None
) -> Any:
    """`conform` for one example in tf.data."""
    kept = {name: value for name, value in example.items() if keep is None or name in keep}
    if "inputs" in features and "inputs" not in own:
        kept["inputs"] = tf.constant(filler(features["inputs"]))
        if "targets" + PRETOKENIZED in kept:
            kept["inputs" + PRETOKENIZED] = tf.constant("")
    if has_mask(features) and not has_mask(own):
        kept[LOSS_MASK] = tf.ones_like(kept["targets"], tf.int32)
    return kept
