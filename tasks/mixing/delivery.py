"""Estimates what one epoch of a task delivers at given lengths, without reading it all.

The task's real steps run on a stand-in for the split. For known steps the stand-in is made-up ids
with the lengths in the index. For foreign steps it is a fixed-seed sample, matched to those
lengths.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.bridge.descriptions import TaskDescription
from tasks.cache import stats
from tasks.cache.build import Build
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.mixing import rates
from tasks.preprocessors import running, tokens
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.loss_masks import has_mask, losses_of
from tasks.reading import finding
from tasks.reading.pipeline import Pipeline
from tasks.reading.request import Request
from tasks.reading.stream import no_examples

_STAND_IN_EXAMPLES = 1024
_STAND_IN_TOKENS = 2 << 20
_SAMPLE_EXAMPLES = 16_384
_SAMPLE_TOKENS = 4 << 20


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The means are per delivered example."""

    examples: float | None  # In one epoch. None if an uncached source is too large to tell.
    tokens: float  # With EOS and sentinels: what takes room in a row.
    characters: float | None  # None without character counts.
    trimmed: float  # Tokens cut off to fit the lengths.
    shortened: float  # Conversations that lost their last turns for that.
    dropped: float  # And those that had no answer left.
    lengths: dict[str, np.ndarray]  # By feature, those of some typical examples.
    is_sampled: bool = False  # Whether real examples were read, and not only the index.

    def mean(self, unit: str) -> float:
        """The size of a delivered example, in one of `rates.UNITS`."""
        return {
            rates.EXAMPLES: 1.0,
            rates.TOKENS: self.tokens,
            rates.CHARACTERS: self.characters or 0.0,
        }[unit]


def measure(task: TaskDescription, request: Request) -> Delivery:
    """What the task delivers for the request's split and lengths; by its cache, if it has one."""
    try:
        cache = finding.require(task)
    except finding.NotCachedError:
        if request.use_cached and task.supports_caching:
            raise
        cache = None
    can_shuffle = task.shuffle_buffer_size is not None
    request = Request(
        request.sequence_length,
        request.split,
        cache is not None,
        can_shuffle,
        trim=request.trim,
        keep=(),
    )
    pipeline = Pipeline(task, request)
    route = pipeline.route
    counts = cache.stats(request.split) if cache else {}
    histograms = cache.index(request.split).lengths if isinstance(cache, Build) else {}
    sized = [name for name, each in task.output_features.items() if tokens.counts_as_tokens(each)]
    cached_tokens = {name: counts.get(name + stats.TOKENS, 0) for name in sized}

    result, examples, is_sampled = None, None, False
    if route.input_schema is not None:
        cached = set(route.input_schema.names) & set(task.output_features)
        if (
            cached
            and cached == set(histograms)
            and not any(map(step_kinds.is_opaque, route.steps.steps))
            and not has_mask(task.output_features)
        ):
            stand_in = _made_up(task, histograms, route.input_schema)
            # Made-up ids are all text, also where the cache has an EOS.
            cached_tokens = {
                name: int(histogram.prod(axis=1).sum()) for name, histogram in histograms.items()
            }
            total: int | None = counts["examples"]
        else:
            stand_in, complete = _head(route.inputs())
            is_sampled = True
            total = stand_in.num_rows if complete and stand_in else counts.get("examples")
            if stand_in and histograms and not complete:
                stand_in = _matched(stand_in, histograms)
        if stand_in:
            result, per_input = _run(route.counting_steps, stand_in)
            examples = total and total * per_input
    if not result:
        # A foreign source, or a filter that the sample did not get through.
        result, complete = _head(pipeline.chunks())
        examples, is_sampled = result.num_rows if result and complete else None, True
    if not result:
        raise no_examples(task.name)
    summary = _summarize(
        task,
        result,
        examples,
        stats.characters_by_feature(task.output_features, counts),
        cached_tokens,
    )
    return dataclasses.replace(summary, is_sampled=is_sampled)


def _run(steps: running.Steps, stand_in: Chunk) -> tuple[Chunk, float]:
    """The steps' examples, without a short last window, and their number for each input."""
    carried: dict[str, Any] = {}
    result = steps.on_chunk(stand_in, 0, carried)
    if not carried:
        return result, result.num_rows / stand_in.num_rows
    if not result.num_rows:
        return _run(steps, chunks.concat([stand_in] * 4))
    rest = steps.on_chunk(stand_in.slice(0, 0), 0, carried, last=True)
    return result, result.num_rows * (1 + rest.nbytes / result.nbytes) / stand_in.num_rows


def _head(parts: Iterator[Chunk]) -> tuple[Chunk | None, bool]:
    """A sample from the start, and whether it is everything."""
    taken: list[Chunk] = []
    examples = size = 0
    for part in parts:
        if examples >= _SAMPLE_EXAMPLES or size >= _SAMPLE_TOKENS:
            return chunks.concat(taken), False
        taken.append(part)
        examples, size = examples + part.num_rows, size + chunks.sizes(part).sum()
    return chunks.concat(taken) if taken else None, True


def typical_lengths(histogram: np.ndarray, count: int) -> np.ndarray:
    """The mean lengths of `count` equally large groups of examples, shortest first."""
    lengths, examples = histogram.T
    seen, summed = offsets_of(examples), offsets_of(lengths * examples)
    means = np.diff(np.interp(np.linspace(0, seen[-1], count + 1), seen, summed)) * count / seen[-1]
    # Rounding the running sum keeps the total.
    return np.diff(np.round(np.cumsum(means)), prepend=0).astype(np.int64)


def _made_up(
    task: TaskDescription, histograms: Mapping[str, np.ndarray], schema: pa.Schema
) -> Chunk:
    examples = int(next(iter(histograms.values()))[:, 1].sum())
    mean = sum(histogram.prod(axis=1).sum() for histogram in histograms.values()) / examples
    count = min(examples, _STAND_IN_EXAMPLES, max(64, int(_STAND_IN_TOKENS / max(mean, 1))))
    columns = {}
    for name, histogram in histograms.items():
        offsets = offsets_of(typical_lengths(histogram, count)[randomness.permutation(count, name)])
        vocabulary = task.output_features[name].vocabulary
        word = min({3, 4, 5} - {vocabulary.eos_id, vocabulary.pad_id})
        values = np.full(offsets[-1], word, schema.field(name).type.value_type.to_pandas_dtype())
        columns[name] = chunks.from_rows(values, offsets)
    return pa.record_batch(columns)


def _matched(sample: Chunk, histograms: Mapping[str, np.ndarray]) -> Chunk:
    """Half the sample, with the whole split's lengths, which removes most sampling error."""
    name = max(histograms, key=lambda name: histograms[name].prod(axis=1).sum())
    lengths = np.diff(sample.column(name).offsets.to_numpy())
    by_length = np.argsort(lengths, kind="stable")
    wanted = np.sort(typical_lengths(histograms[name], max(1, sample.num_rows // 2)))
    low, high = (np.searchsorted(lengths[by_length], wanted, side) for side in ("left", "right"))
    # Examples of one length take turns.
    places = low + (np.arange(len(wanted)) - np.searchsorted(wanted, wanted)) % np.maximum(
        high - low, 1
    )
    return sample.take(np.sort(by_length[np.minimum(places, len(lengths) - 1)]))


def _summarize(
    task: TaskDescription,
    result: Chunk,
    examples: float | None,
    characters: Mapping[str, int],
    cached_tokens: Mapping[str, int],
) -> Delivery:
    per_token = {
        name: count / cached_tokens[name]
        for name, count in characters.items()
        if cached_tokens.get(name)
    }
    overall = sum(characters.values()) / max(1, sum(cached_tokens.values()))
    lengths, text = {}, 0.0
    for name, column in chunks.columns_of(result).items():
        if name not in task.output_features or not chunks.is_tokens(column.type):
            continue
        if not tokens.counts_as_tokens(task.output_features[name]):
            continue
        ids, offsets = chunks.rows(column)
        lengths[name] = np.diff(offsets)
        vocabulary = task.output_features[name].vocabulary
        is_text = (ids != vocabulary.eos_id) & (ids != vocabulary.pad_id)
        if vocabulary.extra_ids:
            is_text &= ids < vocabulary.vocab_size - vocabulary.extra_ids
        text += np.count_nonzero(is_text) * per_token.get(name, overall)
    count = result.num_rows
    trimmed, shortened, dropped = losses_of(result).mean(axis=0).tolist()
    mean_tokens = sum(int(part.sum()) for part in lengths.values()) / count
    mean_characters = text / count if per_token else None
    if characters and not per_token and examples:
        # Text was cached and is tokenized later: all of it arrives,
        # but for the part that is trimmed.
        mean_characters = (
            sum(characters.values()) / examples * (1 - trimmed / max(mean_tokens + trimmed, 1))
        )
    return Delivery(examples, mean_tokens, mean_characters, trimmed, shortened, dropped, lengths)
