"""Stops where a holdout would be chosen by what may be just a label."""

import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.errors import TaskcacheError
from tasks.preprocessors import objectives
from tasks.sources.base import FileSource


def check_holdout_key(task: TaskDescription) -> None:
    """Raises if the holdout goes by `targets` alone, and that may be just a label."""
    source = task.source
    if not isinstance(source, FileSource) or not source.holdout or source.holdout_key:
        return
    unhashed = [name for name in source.schema.names if name != "targets"]
    if source.holdout_features != ["targets"] or not unhashed:
        return
    features = task.output_features
    texts = {name for name in features if not isinstance(features[name], seqio.ContinuousFeature)}
    if any(map(objectives.makes_inputs, [*task.steps_before_cache, *task.steps_after_cache])):
        texts.discard("inputs")
    if texts - {"targets"}:
        raise TaskcacheError(
            f"Its holdout would go by 'targets' alone, though the model also gets"
            f" {sorted(texts - {'targets'})}. If 'targets' is a label, whole classes would be held"
            " out.",
            remedy=f"Give the source holdout_key=, with the text among {source.schema.names}.",
            task=task.name,
        )
