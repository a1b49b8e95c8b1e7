"""What a loader's saved state must agree with for it to mean the same place."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tasks.cache.build import Build
from tasks.core.randomness import seed_of
from tasks.errors import TaskcacheError
from tasks.migrations import format_1
from tasks.migrations.format_1_digest import Format1Digester
from tasks.mixing.stream import Mix
from tasks.preprocessors.steps import function_and_keywords
from tasks.preprocessors.tokens import drop_bos
from tasks.reading.pipeline import Pipeline
from tasks.sources.base import FileSource
from tasks.staleness import definition, file_hashes, source_files

VERSION = 2

_MEANINGS = {
    "tasks": "the set of tasks",
    "data": "the data of a task",
    "files": "the data in a task's files",
    "steps": "the preprocessors or output features of a task",
    "rates": "the rates",
    "special_tokens": "special_tokens= of a vocabulary",
    "holdouts": "the features that choose the held-out examples (holdout_key=)",
    "feature_converter": "the feature converter",
}


def hashes_of(mix: Mix, converter: Any, version: int = VERSION) -> dict[str, str]:
    """A short hash of each part of the definition that decides the batches."""

    def digest(value: Any, task_version: str | None = None) -> str | None:
        if version == 1:
            return Format1Digester().digest(value)
        return definition.digester_for(task_version).digest(value)

    parts = {
        "tasks": [task.name for task in mix.plan.tasks],
        "data": [_data(pipeline, digest) for pipeline in mix.pipelines],
        "steps": [_steps(pipeline, digest) for pipeline in mix.pipelines],
        "rates": (
            [
                [f"{value:.9g}" for value in (phase.start, *row)]
                for phase, row in zip(mix.plan.phases, mix.rates, strict=True)
            ]
            + [[str(mix.stop_on_empty)]]
        ),
        "feature_converter": digest(converter),
        "special_tokens": mix.matches_special_tokens,
        "holdouts": [source.holdout_features for source in _uncached_with_holdouts(mix)],
    }
    if version > 1:
        parts["files"] = [_files(pipeline) for pipeline in mix.pipelines]
    return {name: _hash(part) for name, part in parts.items()}


def check_form(state: Any) -> None:
    """Raises unless this is a state that this release can read."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise TaskcacheError(f"This is not what Loader.get_state returns: {state!r:.80}")
    if state["version"] > VERSION:
        raise TaskcacheError(
            f"The state has version {state['version']}, and this release reads up to {VERSION}."
            " Upgrade taskcache."
        )
    if missing := {"arguments", "definition", "position", "delivered"} - state.keys():
        raise TaskcacheError(f"The state is damaged: it has no {sorted(missing)}.")


def builds_of(state: Mapping[str, Any], tasks: Iterable[str]) -> Mapping[str, str]:
    """By task, how the id of the build starts that the saved run read."""
    if state["version"] == 1:
        return dict.fromkeys(tasks, format_1.ID_START)
    return state.get("builds", {})


def check(
    state: Mapping[str, Any],
    arguments: Mapping[str, Any],
    hashes: Mapping[str, str],
    mix: Mix,
    builds: Mapping[str, str],
) -> None:
    """Says why, unless a loader of these arguments and hashes could have saved the state."""
    for name, value in arguments.items():
        if state["arguments"].get(name) != value:
            raise TaskcacheError(
                f"The state was saved with {name}={state['arguments'].get(name)!r}, and this loader"
                f" has {value!r}."
            )
    # Release 0.1.0 saved neither. It had no choice of special tokens, and hashed all features.
    all_features = [sorted(source.schema.names) for source in _uncached_with_holdouts(mix)]
    saved = {"special_tokens": hashes["special_tokens"], "holdouts": _hash(all_features)}
    saved |= state["definition"]
    for name, value in hashes.items():
        if name == "data" and saved.get(name) != value:
            for task, id in state.get("builds", {}).items() - builds.items():
                raise TaskcacheError(
                    f"The state needs the data of build {id} of '{task}'. That build was deleted,"
                    " is in another cache folder, or has another definition than the task has now."
                )
        if saved.get(name) != value:
            raise TaskcacheError(
                f"The state was saved from another definition: {_MEANINGS[name]} changed since."
                " Go back to the definitions of that run, with the builds that it read, or start"
                " without the state."
            )


def _hash(part: Any) -> str:
    return f"{seed_of(json.dumps(part)):016x}"


def _uncached_with_holdouts(mix: Mix) -> list[FileSource]:
    sources = (pipeline.task.source for pipeline in mix.pipelines if not pipeline.cache)
    return [source for source in sources if isinstance(source, FileSource) and source.holdout]


def _data(pipeline: Pipeline, digest: Callable[..., str | None]) -> Any:
    split, cache, task = pipeline.request.split, pipeline.cache, pipeline.task
    if isinstance(cache, format_1.Format1Build):
        return cache.manifest.splits[split].segments[0].index_crc32
    if isinstance(cache, Build):
        return [segment.index_crc32 for segment in cache.manifest.splits[split].segments]
    if cache:
        return list(cache.shards(split).values())
    sizes = None
    if isinstance(task.source, FileSource):
        sizes = [file.size for file in task.source.find_files(split)]
    return [
        digest(task.source, task.version),
        sizes,
        task.source.pool_size(split) if sizes else None,
    ]


def _files(pipeline: Pipeline) -> Any:
    """Of a task that is read from its source, each file's size, and a sample of the first few."""
    task, request = pipeline.task, pipeline.request
    if request.use_cached and task.supports_caching:
        return None
    found = source_files.listing(task.source, request.split, thorough=False).files
    sampled = [file for file in found[: file_hashes.READER_SAMPLES] if not file.is_remote]
    return [[file.size for file in found], list(map(file_hashes.sample_hash, sampled))]


def _steps(pipeline: Pipeline, digest: Callable[..., str | None]) -> Any:
    task = pipeline.task
    own = (step for step in pipeline.steps.steps if function_and_keywords(step)[0] is not drop_bos)
    steps = [digest(step, task.version) for step in own]
    version = [] if task.version is None else [task.version]
    return [steps, digest(task.output_features), task.shuffle_buffer_size, *version]
