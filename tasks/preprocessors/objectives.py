"""Training objectives on chunks: span corruption, prefix LM, and joined documents."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import seqio

from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import joining, steps
from tasks.preprocessors.steps import ChunkCall, chunk_step
from tasks.preprocessors.tokens import Features, Lengths, token_column
from tasks.vocabularies import sentinels


def makes_inputs(step: steps.Preprocessor) -> bool:
    """Whether the step turns `targets` into `inputs` and `targets`."""
    return steps.function_and_keywords(step)[0] in (span_corruption, prefix_lm)


def joins_documents(step: steps.Preprocessor) -> bool:
    """Whether the step carries tokens from one chunk to the next."""
    return steps.function_and_keywords(step)[0] in (concatenate, span_corruption)


@chunk_step
@stable_name("concatenate")
def concatenate(
    chunk: Chunk, sequence_length: Lengths, feature: str = "targets", *, call: ChunkCall
) -> Chunk:
    """Joins documents end to end and cuts them into windows of exactly `sequence_length[feature]`.

    Put it after `append_eos`. Other features are dropped. Only a stream's last window is short.
    """
    return joining.windows(chunk, feature, _length(sequence_length, feature, "concatenate"), call)


@chunk_step
@stable_name("prefix_lm")
def prefix_lm(chunk: Chunk, sequence_length: Lengths, *, call: ChunkCall) -> Chunk:
    """Cuts `targets` at a random place: the start becomes `inputs`, and the rest `targets`.

    Put it after `append_eos`. A document too long for both lengths makes several examples, so no
    token is lost. Other features are dropped.
    """
    most_inputs, most_targets = (
        _length(sequence_length, name, "prefix_lm") for name in ("inputs", "targets")
    )
    documents = token_column(chunk, "targets", "prefix_lm")
    offsets = chunks.token_offsets(documents)
    # Pieces of equal size, and no longer than leaves a choice of cuts.
    longest = max(most_inputs, most_targets, 2)
    pieces = -(-np.diff(offsets) // longest)
    origin = np.repeat(np.arange(len(pieces)), pieces)
    place = np.arange(len(origin)) - offsets_of(pieces)[origin]
    lengths = np.diff(
        np.append(offsets[origin] + np.diff(offsets)[origin] * place // pieces[origin], offsets[-1])
    )
    low = np.maximum(np.minimum(1, lengths - 1), lengths - most_targets)
    high = np.minimum(most_inputs, lengths - 1)
    cuts = low + (randomness.uniform(len(lengths), call.seed) * (high - low + 1)).astype(np.int64)
    halves = np.stack([cuts, lengths - cuts], axis=1).ravel()
    in_turns = chunks.recut(documents, offsets_of(halves))
    evens = np.arange(0, len(halves), 2)
    return pa.record_batch(
        {
            "inputs": chunks.take_from_column(in_turns, evens),
            "targets": chunks.take_from_column(in_turns, evens + 1),
            **{name: tags.take(origin) for name, tags in steps.tags_of(chunk).items()},
        }
    )


@chunk_step
@stable_name("span_corruption")
def span_corruption(
    chunk: Chunk,
    output_features: Features,
    sequence_length: Lengths,
    noise_density: float = 0.15,
    mean_noise_span_length: float = 3.0,
    *,
    call: ChunkCall,
) -> Chunk:
    """T5's objective (Raffel et al. 2020, section 3.1.4), on documents joined end to end.

    Random spans of `targets` are replaced by sentinels to make `inputs`; the new `targets` are
    the spans, each after its sentinel. Put it before `append_eos`: it leaves room for the EOS.
    Other features are dropped.

    Args:
        chunk: tokenized documents.
        output_features: seqio passes them.
        sequence_length: seqio passes it. Windows are as long as lets `inputs` fill its length.
        noise_density: the share of tokens that are replaced.
        mean_noise_span_length: tokens in an average span.
        call: the seed, and the tokens left over from the chunk before.
    """
    if not 0 < noise_density < 1 or mean_noise_span_length < 1:
        raise TaskcacheError(
            "span_corruption needs 0 < noise_density < 1 and mean_noise_span_length >= 1."
        )
    most_inputs, most_targets = (
        _length(sequence_length, name, "span_corruption") for name in ("inputs", "targets")
    )
    sizes = np.arange(2, int(most_inputs / (1 - noise_density)) + 3)
    noise, spans = _noise_and_spans(sizes, noise_density, mean_noise_span_length)
    fitting = np.flatnonzero(sizes - noise + spans + 1 <= most_inputs)
    if not len(fitting):
        raise TaskcacheError(
            f"span_corruption needs an 'inputs' length of at least 3, but has {most_inputs}."
        )
    size, needed_targets, needed_spans = (
        int(part[fitting[-1]]) for part in (sizes, noise + spans + 1, spans)
    )
    if needed_targets > most_targets:
        raise TaskcacheError(
            f"span_corruption makes {needed_targets} target tokens for {most_inputs} of inputs, and"
            f" the length of 'targets' is {most_targets}. Raise it to {needed_targets}."
        )
    last_sentinel = _last_sentinel(output_features, needed_spans)

    joined = joining.windows(chunk, "targets", size, call)
    values, offsets = chunks.rows(joined.column("targets"))
    lengths = np.diff(offsets)
    parts = []
    # Full windows, then at most one short one.
    for length in sorted(set(lengths.tolist()), reverse=True):
        start = offsets[np.argmax(lengths == length)]
        windows = values[start : start + length * np.count_nonzero(lengths == length)].reshape(
            -1, length
        )
        parts.append(
            _corrupt(windows, noise_density, mean_noise_span_length, last_sentinel, call.seed)
        )
    nothing = pa.record_batch(dict.fromkeys(["inputs", "targets"], joined.column("targets")))
    return steps.with_tags(chunks.concat(parts) if parts else nothing, joined)


def _noise_and_spans(
    lengths: np.ndarray, density: float, mean_span: float
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens are replaced, and in how many spans.

    Each span needs a kept token before it.
    """
    noise = np.clip(np.round(lengths * density), 1, np.maximum(lengths - 1, 1)).astype(np.int64)
    spans = np.clip(np.round(noise / mean_span), 1, np.maximum(lengths - noise, 1)).astype(np.int64)
    return noise, spans


def _corrupt(
    windows: np.ndarray, density: float, mean_span: float, last_sentinel: int, seed: int
) -> Chunk:
    count, length = windows.shape
    noise, spans = (int(part) for part in _noise_and_spans(np.array(length), density, mean_span))
    kept_runs = _partitions(count, length - noise, spans, seed, "kept")
    noise_runs = _partitions(count, noise, spans, seed, "noise")
    is_noise = np.repeat(
        np.tile([False, True], count * spans), np.stack([kept_runs, noise_runs], axis=2).ravel()
    )
    markers = np.tile(last_sentinel - np.arange(spans), count)
    flat = windows.ravel()
    inputs = np.insert(flat[~is_noise], np.cumsum(kept_runs), markers)
    targets = np.insert(flat[is_noise], np.cumsum(noise_runs) - noise_runs.ravel(), markers)
    return pa.record_batch(
        {
            "inputs": chunks.from_rows(inputs, np.arange(count + 1) * (length - noise + spans)),
            "targets": chunks.from_rows(targets, np.arange(count + 1) * (noise + spans)),
        }
    )


def _partitions(count: int, total: int, parts: int, *labels: randomness.Label) -> np.ndarray:
    """`count` rows of `parts` positive numbers that sum to `total`, all equally likely."""
    if parts == 1:
        return np.full((count, 1), total)
    keys = randomness.keys(count * (total - 1), *labels).reshape(count, total - 1)
    is_cut = keys <= np.partition(keys, parts - 2, axis=1)[:, parts - 2, None]
    cuts = np.nonzero(is_cut)[1].reshape(count, parts - 1) + 1
    return np.diff(cuts, axis=1, prepend=0, append=total)


def _last_sentinel(output_features: Mapping[str, seqio.Feature], needed: int) -> int:
    if "inputs" not in output_features or "targets" not in output_features:
        raise TaskcacheError("span_corruption needs the output features 'inputs' and 'targets'.")
    vocabulary = output_features["targets"].vocabulary
    if (present := sentinels.count_in(vocabulary)) < needed:
        raise TaskcacheError(
            f"span_corruption needs {needed} sentinel ids at this length, and the vocabulary has"
            f" {present}; real tokens would serve as sentinels."
            f" Use tasks.vocabulary(name, extra_ids={max(needed, 100)})."
        )
    return vocabulary.vocab_size - 1


def _length(sequence_length: Lengths, name: str, step: str) -> int:
    length = (sequence_length or {}).get(name)
    if length is None:
        raise TaskcacheError(f"{step} needs a sequence length for '{name}'.")
    return length
