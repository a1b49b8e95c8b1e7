"""What a loader's definitions were when it saved a state, so that a change can be told."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from tasks.bridge import seqio_private
from tasks.bridge.descriptions import MixtureDescription
from tasks.cache.build import Build
from tasks.core.randomness import seed_of
from tasks.loading.arguments import Arguments
from tasks.mixing.mix import Mix
from tasks.mixing.plan import Target
from tasks.preprocessors import chats
from tasks.reading.pipeline import Pipeline
from tasks.sources.base import FileSource
from tasks.staleness import definition, file_hashes, source_files
from tasks.vocabularies import markers


@dataclasses.dataclass(frozen=True)
class TaskIdentity:
    """The strings are hashes, but for the ids of the build and its segments."""

    steps: str  # With the output features.
    source: str | None  # Of a task that is read without a build.
    build: str | None
    segments: list[str]
    shares: list[float] | None = None  # The target in each phase. None once it has been removed.
    units: str | None = None
    rates: str | None = None  # As they were written, whatever they came to.


def of_run(arguments: Arguments) -> dict[str, Any]:
    """The parts that belong to no one task."""
    provider, ending, points = arguments.provider, False, []
    if isinstance(provider, MixtureDescription):
        ending = provider.stop_on_empty
        points = [[float(point), provider.unit] for point, _ in provider.phases[1:]]
    converter = definition.digester_for(None).digest(conversion(arguments))
    return {"feature_converter": converter, "stop_on_empty": bool(ending), "phases": points}


def conversion(arguments: Arguments) -> list[Any]:
    """What is done to the tasks' examples."""
    settings = arguments.converter and seqio_private.converter_settings(arguments.converter)
    return [type(arguments.converter), settings, arguments.sample_fn]


def of_tasks(mix: Mix, targets: Mapping[str, list[Target]]) -> dict[str, TaskIdentity]:
    """By name, in order."""
    rates = {id(r): r for each in targets.values() for target in each for r in target.rates}
    digest = functools.cache(lambda key: definition.digester_for(None).digest(rates[key]))
    return {
        name: dataclasses.replace(
            of_pipeline(pipeline),
            shares=[target.share for target in targets[name]],
            units=_hash([target.units for target in targets[name]]),
            rates=_hash([[digest(id(rate)) for rate in target.rates] for target in targets[name]]),
        )
        for name, pipeline in mix.pipelines.items()
    }


def of_pipeline(pipeline: Pipeline) -> TaskIdentity:
    """That of a task outside any mixture."""
    task, route = pipeline.task, pipeline.route
    features = task.output_features
    steps = [
        [definition.digester_for(task.version).digest(step) for step in route.steps.steps],
        definition.digester_for(None).digest(features),
        [markers.matches_special_tokens(feature.vocabulary) for feature in features.values()],
        task.shuffle_buffer_size,
        task.version,
    ]
    if isinstance(route.cache, Build):
        segments = route.cache.manifest.splits[pipeline.request.split].segments
        return TaskIdentity(_hash(steps), None, route.cache.id, [each.id for each in segments])
    return TaskIdentity(_hash(steps), _hash(_source(pipeline)), None, [])


def _source(pipeline: Pipeline) -> Any:
    """Its settings, each file's size, and a sample of the first few."""
    task, split, source = pipeline.task, pipeline.request.split, pipeline.task.source
    if pipeline.route.cache:
        return list(pipeline.route.cache.shards(split).values())
    parts: list[Any] = [definition.digester_for(task.version).digest(source)]
    if isinstance(source, FileSource):
        parts += [source.pool_size(split), source.holdout and source.holdout_features]
    if not pipeline.route.uses_cache:
        parts += [str(each.date) for each in map(chats.template_of, pipeline.route.before) if each]
        found = source_files.listing(source, split, thorough=False).files
        sampled = [file for file in found[: file_hashes.READER_SAMPLES] if not file.is_remote]
        parts += [[file.size for file in found], list(map(file_hashes.sample_hash, sampled))]
    return parts


def _hash(part: Any) -> str:
    return f"{seed_of(json.dumps(part)):016x}"
