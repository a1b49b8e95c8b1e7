"""The output features of a mixture, and how a task's examples are made to have them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks import chunks
from tasks.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors.tokens import PRETOKENIZED

Features = Mapping[str, seqio.Feature]


def united(tasks: Sequence[seqio.Task]) -> dict[str, seqio.Feature]:
    """Every feature that some task has. It loads no vocabulary."""
    features = {name: feature for task in reversed(tasks) for name, feature in task.output_features.items()}
    return dict(sorted(features.items()))


def check(mixture: str, tasks: Sequence[seqio.Task]) -> None:
    """Raises unless the tasks agree on their features, except that some may lack `inputs`."""
    owners = {name: task for task in reversed(tasks) for name in task.output_features}
    for task in tasks:
        for name, owner in owners.items():
            first, feature = owner.output_features[name], task.output_features.get(name)
            if feature is None:
                if name == "inputs" and first.rank == 1 and "targets" in task.output_features:
                    continue
                problem = f"'{owner.name}' has the feature '{name}' and '{task.name}' does not"
            elif feature.vocabulary is not first.vocabulary and feature.vocabulary != first.vocabulary:
                problem = (
                    f"'{task.name}' and '{owner.name}' have different vocabularies for '{name}':"
                    f" {feature.vocabulary} and {first.vocabulary}"
                )
            elif (feature.dtype, feature.rank) != (first.dtype, first.rank):
                problem = f"'{task.name}' and '{owner.name}' have different types or ranks for '{name}'"
            else:
                continue
            raise TaskcacheError(f"In mixture '{mixture}', {problem}.")


def filler(feature: seqio.Feature) -> np.ndarray:
    """The `inputs` of a targets-only example: what an empty text would give.

    With no id at all, seqio's packer would number the segments of `inputs` and `targets` differently.
    """
    eos_id = feature.vocabulary.eos_id
    return np.array([] if eos_id is None or not feature.add_eos else [eos_id], feature.dtype.as_numpy_dtype)


def conform(chunk: Chunk, task: seqio.Task, features: Features, keep: Collection[str] | None) -> Chunk:
    """A task's chunk with the mixture's features alone, in the order of their names."""
    columns = {name: column for name, column in chunks.columns_of(chunk).items() if keep is None or name in keep}
    if "inputs" in features and "inputs" not in task.output_features:
        ids = filler(features["inputs"])
        columns["inputs"] = chunks.from_rows(np.tile(ids, chunk.num_rows), np.arange(chunk.num_rows + 1) * len(ids))
        if "targets" + PRETOKENIZED in columns:
            columns["inputs" + PRETOKENIZED] = pa.repeat(pa.scalar(b"", chunks.TEXT), chunk.num_rows)
    return pa.record_batch(dict(sorted(columns.items())))


def conform_example(
    example: Mapping[str, Any], task: seqio.Task, features: Features, keep: Collection[str] | None
) -> Any:
    """`conform` for one example in tf.data."""
    kept = {name: value for name, value in example.items() if keep is None or name in keep}
    if "inputs" in features and "inputs" not in task.output_features:
        kept["inputs"] = tf.constant(filler(features["inputs"]))
        if "targets" + PRETOKENIZED in kept:
            kept["inputs" + PRETOKENIZED] = tf.constant("")
    return kept
