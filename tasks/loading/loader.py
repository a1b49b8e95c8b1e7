"""NumPy batches from any task or mixture, with exact resume."""

import copy
import dataclasses
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import seqio
import tensorflow as tf
from absl import logging

from tasks.batching import converters
from tasks.batching.datasets import Batch, from_batches
from tasks.batching.groups import Batcher, Group, Position, prefetched
from tasks.batching.model_features import ModelFeatures
from tasks.batching.padding import PaddedFeatures, joined_rows
from tasks.bridge import seqio_private
from tasks.bridge.descriptions import (
    Description,
    MixtureDescription,
    TaskDescription,
    TaskOrMixture,
    describe,
)
from tasks.defining import registry
from tasks.errors import TaskcacheError
from tasks.loading import arguments, saved_state
from tasks.mixing import features
from tasks.mixing.plan import Planner
from tasks.mixing.stream import Mix
from tasks.reading import finding
from tasks.reading.pipeline import Request
from tasks.reading.streams import DatasetStream
from tasks.reading.windows import Host
from tasks.vocabularies import markers

_REQUIRED: Any = object()
_COUNTS = ("examples", "tokens", "trimmed_tokens")


class Loader:
    """An iterator of batches. The arguments are those of `seqio.get_dataset`,
    with these differences:

    Args:
        feature_converter: None gives the task's own features, padded, with their lengths.
        shuffle, num_epochs: required, because seqio's defaults make a mixture's rates pointless.
        seed: 0 by default. None is refused, since such a run could not be resumed.
        batch_size: a finite pass ends with a batch that is filled with empty rows.
        max_tokens: in place of `batch_size`, the tokens of a batch with its padding.
        round_shapes: with `max_tokens`, whether batches come in a few shapes only, as XLA needs.
        shared_seed: on a finite pass with several hosts, seeds the one stream that all of them
            read, and so must be the same on all. There `seed`, which hosts may choose for
            themselves, only orders a host's rows.
    """

    _position: Position
    _taken: int
    # The counts as they were when this many of the group's slots had been taken.
    _delivered: tuple[np.ndarray, int]
    _group: Group | None
    _groups: Iterator[Group] | None
    _is_closed: bool
    _converter: seqio.FeatureConverter | None  # One that runs in tf.data.
    _features: ModelFeatures | None  # The work of one that does not.

    def __init__(
        self,
        mixture_or_task_name: str | TaskOrMixture,
        task_feature_lengths: Mapping[str, int] | None,
        feature_converter: seqio.FeatureConverter | None = None,
        dataset_split: str = "train",
        use_cached: bool = False,
        shuffle: bool = _REQUIRED,
        num_epochs: int | None = _REQUIRED,
        shard_info: seqio.ShardInfo | None = None,
        verbose: bool = True,
        seed: int = 0,
        batch_size: int | None = None,
        trim_output_features: bool = True,
        *,
        max_tokens: int | None = None,
        round_shapes: bool = False,
        shared_seed: int = 0,
    ) -> None:
        if shuffle is _REQUIRED or num_epochs is _REQUIRED:
            raise TypeError(
                "Loader needs shuffle= and num_epochs=: True and None to train, False and 1 to"
                " evaluate."
            )
        if not isinstance(task_feature_lengths, Mapping | None):
            raise TaskcacheError(
                f"Lengths are a dict, as {{'targets': 512}}, but are {task_feature_lengths!r}."
            )
        lengths = {name: int(length) for name, length in (task_feature_lengths or {}).items()}
        arguments.check_batching(
            feature_converter, lengths, seed, batch_size, max_tokens, round_shapes
        )
        provider = describe(registry.get(mixture_or_task_name))
        request = Request(
            lengths,
            str(dataset_split),
            use_cached,
            shuffle,
            shard_info,
            num_epochs,
            trim_output_features,
        )
        host, seed = request.host, int(seed)
        # On a finite pass all hosts must agree on the number of steps,
        # so each plans the same whole stream.
        is_shared = request.num_epochs is not None and host.count > 1
        self._seed = int(shared_seed) if is_shared else seed
        self._sample_fn = _sample_fn(provider)
        is_foreign = not (feature_converter is None or ModelFeatures.can_build(feature_converter))
        self._in_tf_data = bool(is_foreign or self._sample_fn)
        # As in seqio, a converter of the user's sees all of a task's features.
        keep = None if is_foreign and isinstance(provider, TaskDescription) else list(lengths)
        request = dataclasses.replace(
            request,
            shard_info=None if is_shared else shard_info,
            keep=keep,
            count_trimmed=not self._in_tf_data,
            for_loader=True,
        )
        self._mix_of = functools.partial(_mix_of, provider, request, feature_converter)
        self._choices = finding.Choices()
        self._mix = self._mix_of(self._choices)
        self._converter, self._features = None, None
        if feature_converter is not None:
            self._use_converter(feature_converter, lengths)
        if is_foreign and max_tokens:
            raise TaskcacheError(
                "max_tokens needs seqio's LM, PrefixLM or EncDec converter, or None."
            )
        if is_foreign:
            padded = PaddedFeatures({}, with_lengths=False)
        else:
            arguments.check_sequences(provider.name, self._mix.features, lengths)
            padded = PaddedFeatures(lengths, with_lengths=True)
        own_seed = seed + (host.index << 32)
        self._batcher = Batcher(
            features=self._features or padded,
            slots_per_batch=batch_size or 1,
            max_tokens=max_tokens,
            round_shapes=round_shapes,
            shuffle=shuffle,
            seed=self._seed if is_shared else own_seed,
            host=host if is_shared else Host(),
            own_seed=own_seed,
        )
        self._made_in_process = os.getpid()
        self._is_batched = bool(batch_size or max_tokens)
        self._arguments = {
            "name": provider.name,
            "seed": seed,
            "shared_seed": int(shared_seed),
            "num_shards": host.count,
            "shard_index": host.index,
            "task_feature_lengths": lengths,
            "dataset_split": request.split,
            "use_cached": bool(use_cached),
            "shuffle": bool(shuffle),
            "num_epochs": request.num_epochs and int(request.num_epochs),
            "batch_size": batch_size and int(batch_size),
            "trim_output_features": bool(trim_output_features),
            "max_tokens": max_tokens and int(max_tokens),
            "round_shapes": bool(round_shapes),
        }
        settings = feature_converter and seqio_private.converter_settings(feature_converter)
        self._conversion = [type(feature_converter), settings, self._sample_fn]
        self._definition = saved_state.hashes_of(self._mix, self._conversion)
        self._go_to(Position(), 0, np.zeros((len(self._mix.plan.tasks), len(_COUNTS)), np.int64))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._is_closed:
            raise TaskcacheError("The loader is closed.")
        if os.getpid() != self._made_in_process:
            self._move_to_this_process()
        saved = self._group, self._position, self._taken, self._delivered
        try:
            return self._next_batch()
        except StopIteration:
            raise
        except BaseException:
            # An error or Ctrl-C ends the background work,
            # which must not pass for the end of the data.
            self._group, self._position, self._taken, self._delivered = saved
            self._go_to(self._position, self._taken, self._counts())
            raise

    @property
    def resumes_by_replay(self) -> bool:
        """Whether `set_state` has to read again some or all of what came before."""
        return self._in_tf_data or not all(pipeline.seeks for pipeline in self._mix.pipelines)

    def get_state(self) -> dict[str, Any]:
        """JSON from which `set_state` goes on with the next batch."""
        state = {
            "version": saved_state.VERSION,
            "arguments": self._arguments,
            "definition": self._definition,
            "builds": self._choices.builds,
            "position": [
                self._position.stream,
                self._position.number,
                self._position.turn,
                self._taken,
            ],
            "delivered": self._counts().tolist(),
        }
        return copy.deepcopy(state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from where a loader with the same arguments and definitions saved `state`.

        It reads the builds that that loader read, also if there are newer ones.
        """
        saved_state.check_form(state)
        choices, mix, definition = self._choices, self._mix, self._definition
        wanted = saved_state.builds_of(state, choices.builds)
        if any(not id.startswith(wanted.get(task, id)) for task, id in choices.builds.items()):
            choices = finding.Choices(wanted)
            mix = self._mix_of(choices)
            definition = saved_state.hashes_of(mix, self._conversion)
        as_saved = definition
        if state["version"] != saved_state.VERSION:
            as_saved = saved_state.hashes_of(mix, self._conversion, state["version"])
        saved_state.check(state, self._arguments, as_saved, mix, choices.builds)
        for task, id in choices.builds.items() - self._choices.builds.items():
            logging.warning("The run goes on with build %s of '%s', not the latest.", id, task)
        self._choices, self._mix, self._definition = choices, mix, definition
        if self.resumes_by_replay:
            logging.warning(
                "The loader of '%s' resumes by replay, which takes longer the further it had got.",
                self._mix.name,
            )
        *position, taken = copy.deepcopy(state["position"])
        self._go_to(Position(*position), taken, np.array(state["delivered"], np.int64))

    def counts(self) -> dict[str, dict[str, int]]:
        """By task: the `examples` and `tokens` delivered so far,
        and the `trimmed_tokens` cut from them.
        """
        if self._in_tf_data:
            raise TaskcacheError(
                "With this feature converter or sample_fn, a loader cannot tell an example's task."
            )
        rows = zip(self._mix.plan.tasks, self._counts().tolist(), strict=True)
        return {task.name: dict(zip(_COUNTS, row, strict=True)) for task, row in rows}

    def as_dataset(self) -> tf.data.Dataset:
        """The batches from here on. Each pass over the dataset starts here,
        and none moves this loader.
        """
        origin = self._copy()
        probe = origin._copy()
        first = next(probe, None)
        if first is None:
            raise TaskcacheError("The loader has no batches left.")
        varies = self._batcher.max_tokens or not self._features

        def spec(array: np.ndarray) -> tf.TensorSpec:
            fixed = int(self._is_batched and not self._batcher.max_tokens)
            shape = (
                [*array.shape[:fixed], *[None] * (array.ndim - fixed)] if varies else array.shape
            )
            return tf.TensorSpec(shape, tf.string if array.dtype == object else array.dtype)

        signature = {name: spec(np.asarray(array)) for name, array in first.items()}
        # The first pass goes on with the probe. Passes may start at once, and only one can pop it.
        begun = {0: itertools.chain([first], probe)}
        size = sum(array.nbytes for array in first.values())
        dataset = from_batches(lambda: begun.pop(0, None) or origin._copy(), signature, size)
        weakref.finalize(dataset, begun.clear)  # TensorFlow may keep the function for good.
        return dataset

    def close(self) -> None:
        """Stops the background thread. `get_state` and `counts` still work."""
        self._go_to(self._position, self._taken, self._counts())
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _move_to_this_process(self) -> None:
        """After a fork, which copies the loader and none of its threads."""
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        remedy = "Iterate it in the process that made it. It reads ahead on a thread of its own."
        if worker and worker.num_workers > 1:
            cause = (
                "Each worker of a DataLoader would get a copy of the Loader, with the same batches."
            )
            raise TaskcacheError(cause, remedy=remedy)
        if self._groups is not None:
            raise TaskcacheError(
                "The Loader was started before this process forked.", remedy=remedy
            )
        self._made_in_process = os.getpid()

    def _use_converter(self, converter: seqio.FeatureConverter, lengths: dict[str, int]) -> None:
        converters.check_keeps_inputs(converter, lengths, self._mix.features, self._mix.name)
        converter = converters.with_start_id(converter, self._mix.features)
        if ModelFeatures.can_build(converter):
            self._features = ModelFeatures.of(converter, lengths)
        else:
            self._converter = converter
            markers.warn_if_zero_is_a_token(self._mix.features)

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._go_to(self._position, self._taken, self._counts())
        return other

    def _go_to(self, position: Position, taken: int, delivered: np.ndarray) -> None:
        self._position, self._taken, self._is_closed = position, taken, False
        self._delivered = delivered, taken
        self._group = self._groups = None

    def _open(self) -> Iterator[Group]:
        state = self._position.stream
        if not self._in_tf_data:
            return prefetched(self._batcher, self._mix.stream(self._seed, state), self._position)
        with self._choices.in_force():
            dataset = self._mix.dataset(self._seed, self._sample_fn)
        if self._converter:
            lengths = self._mix.request.sequence_length or {}
            dataset = converters.convert(self._converter, dataset, lengths, self._mix.features)
        return prefetched(self._batcher, DatasetStream(dataset, state), self._position)

    def _next_batch(self) -> Batch:
        if self._groups is None:
            self._groups = self._open()
        parts, wanted = [], self._batcher.slots_per_batch
        while wanted:
            if self._group is None or self._taken >= self._group.slots:
                group = next(self._groups)
                if self._group is not None:
                    self._delivered, self._taken = (self._counts(), 0), 0
                self._group, self._position = group, group.position
                continue
            count = min(wanted, self._group.slots - self._taken)
            parts.append(self._group.slicer(self._taken, self._taken + count))
            self._taken, wanted = self._taken + count, wanted - count
        batch = joined_rows(parts)
        return batch if self._is_batched else {name: array[0, ...] for name, array in batch.items()}

    def _counts(self) -> np.ndarray:
        counts, start = self._delivered
        if self._group is None:
            return counts
        task, tokens, trimmed = self._group.sizes[
            self._group.bounds[start] : self._group.bounds[self._taken]
        ].T
        added = [np.bincount(task, weights, len(counts)) for weights in (None, tokens, trimmed)]
        return counts + np.stack(added, axis=1).astype(np.int64)


def _mix_of(
    provider: Description,
    request: Request,
    converter: seqio.FeatureConverter | None,
    choices: finding.Choices,
) -> Mix:
    with choices.in_force():
        plan = Planner(request).plan(provider)
        if converter is not None:
            declared = features.united(task.output_features for task in plan.tasks)
            lengths = dict(request.sequence_length or {})
            added_bos = converters.added_bos(converter, lengths, declared)
            request = dataclasses.replace(request, added_bos=added_bos)
        stop_on_empty = isinstance(provider, MixtureDescription) and provider.stop_on_empty
        return Mix(provider.name, plan, request, stop_on_empty)


def _sample_fn(provider: Description) -> seqio.SampleFn | None:
    if isinstance(provider, TaskDescription):
        return None
    if provider.has_own_get_dataset:
        raise TaskcacheError(
            f"The class of '{provider.name}' has a get_dataset of its own, which a Loader would"
            " bypass."
        )
    return provider.sample_fn
