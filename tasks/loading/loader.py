"""NumPy batches from any task or mixture, with exact resume."""

import copy
import itertools
import numbers
import os
import sys
import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import seqio
import tensorflow as tf
from absl import logging

from tasks.batching.datasets import Batch, from_batches
from tasks.batching.feed import Feed, Progress, Step
from tasks.batching.groups import COUNTS, Origin
from tasks.bridge.descriptions import TaskOrMixture, describe
from tasks.defining import registry
from tasks.errors import TaskcacheError
from tasks.loading import resuming, saved_state
from tasks.loading.arguments import Arguments, checked_lengths, checked_seed
from tasks.loading.run import Run
from tasks.preprocessors.loss_masks import has_mask
from tasks.reading import finding
from tasks.reading.request import Request

if TYPE_CHECKING:
    from tasks.loading.torch_dataset import TorchDataset

_NOT_GIVEN: Any = object()


class Loader:
    """An iterator of batches. It takes the arguments of `seqio.get_dataset`, with these changes:

    Args:
        feature_converter: None gives the task's own features, padded, with their lengths.
        shuffle, num_epochs: required, because seqio's defaults make a mixture's rates pointless.
        global_batch_size: the rows of one step of all hosts together. They then read one stream,
            whatever their number, and each gets its rows of it.
        shared_seed: seeds a stream that the hosts share, and so must be the same on all.
        batch_size: in place of `global_batch_size`, the rows of this host, which then reads its own
            part of each task. On a finite pass the hosts still share a stream.
        seed: 0 by default. It seeds this host's own stream, or orders its rows of a shared one.
        max_tokens: in place of `batch_size`, the tokens of a batch with its padding.
        round_shapes: with `max_tokens`, whether batches come in a few shapes only, as XLA needs.
        task_ids: whether batches have `task_ids`: for each token of the targets, an index into
            `task_names`, and -1 for padding.
    """

    def __init__(
        self,
        mixture_or_task_name: str | TaskOrMixture,
        task_feature_lengths: Mapping[str, int] | None,
        feature_converter: seqio.FeatureConverter | None = None,
        dataset_split: str = "train",
        use_cached: bool = False,
        shuffle: bool = _NOT_GIVEN,
        num_epochs: int | None = _NOT_GIVEN,
        shard_info: seqio.ShardInfo | None = None,
        verbose: bool = True,
        seed: int = _NOT_GIVEN,
        batch_size: int | None = None,
        trim_output_features: bool = True,
        *,
        global_batch_size: int | None = None,
        shared_seed: int = 0,
        max_tokens: int | None = None,
        round_shapes: bool = False,
        task_ids: bool = False,
    ) -> None:
        if shuffle is _NOT_GIVEN or num_epochs is _NOT_GIVEN:
            raise TypeError(
                "Loader needs shuffle= and num_epochs=: True and None to train, False and 1 to"
                " evaluate."
            )
        request = Request(
            checked_lengths(task_feature_lengths),
            str(dataset_split),
            use_cached,
            shuffle,
            shard_info,
            num_epochs,
            trim_output_features,
        )
        self._arguments = Arguments(
            provider=describe(registry.get(mixture_or_task_name)),
            request=request,
            converter=feature_converter,
            seed=None if seed is _NOT_GIVEN else checked_seed("seed", seed),
            shared_seed=checked_seed("shared_seed", shared_seed),
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            max_tokens=max_tokens,
            round_shapes=round_shapes,
            task_ids=task_ids,
        )
        if seed is _NOT_GIVEN and request.host.count < _dataloader_workers():
            raise TaskcacheError(
                "Each worker of a DataLoader would make the same Loader, with the same batches.",
                remedy="Give num_workers=0. It reads ahead on a thread of its own.",
            )
        self._is_batched = bool(batch_size or global_batch_size or max_tokens)
        self._made_in_process = os.getpid()
        self._is_closed = self._is_started = False
        self._last_step: Step | None = None
        self._opened: tuple[Run, Feed] | None = None
        # The run on the latest builds. If they are stale, a state may still name others.
        self._latest: Run | finding.StaleError
        try:
            self._latest = Run(self._arguments, {})
        except finding.StaleError as error:
            self._latest = error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch = self._take_step(fetches=True)
        if batch is None:
            raise StopIteration
        return batch if self._is_batched else {name: array[0, ...] for name, array in batch.items()}

    def skip(self, batches: int) -> None:
        """Passes over some batches, or all that are left. They count as delivered."""
        if not isinstance(batches, numbers.Integral) or batches < 0:
            raise TaskcacheError(f"skip takes a number of batches, 0 or more, but got {batches!r}.")
        for _ in range(batches):
            if self._take_step(fetches=False) is None:
                break

    def origins(self) -> list[list[Origin]]:
        """For each row of the last batch, also a skipped one: where its examples are from."""
        self._arguments.check_knows_tasks()
        if self._last_step is None:
            raise TaskcacheError("The loader has given no batch since it was made or restored.")
        return self._last_step.origins()

    @property
    def task_names(self) -> list[str]:
        """What `task_ids` index. Tasks that a change of course has removed come last."""
        return list(self._run.tasks)

    @property
    def resumes_by_replay(self) -> bool:
        """Whether `set_state` has to read again some or all of what came before."""
        return self._run.resumes_by_replay

    def get_state(self) -> dict[str, Any]:
        """JSON from which `set_state` goes on with the next batch."""
        return saved_state.to_json(self._run, self._feed.progress())

    def set_state(self, state: Mapping[str, Any], allow: Collection[str] = ()) -> None:
        """Goes on from where a loader with the same arguments saved `state`.

        Args:
            state: what `get_state` returned.
            allow: what may differ from that run: "rates" (or phases), "tasks" (added or removed),
                and "data" (files appended). Without "data", it reads the builds that that run read.
        """
        run, progress = resuming.resume(state, self._arguments, allow, self._run_on)
        if isinstance(self._latest, finding.StaleError):
            logging.warning("%s The run goes on with its own builds.", self._latest.cause)
        else:
            for task, id in sorted(
                run.choices.builds.items() - self._latest.choices.builds.items()
            ):
                logging.warning("The run goes on with build %s of '%s', not the latest.", id, task)
        if run.resumes_by_replay:
            logging.warning(
                "The loader of '%s' resumes by replay, which takes longer the further it had got.",
                run.mix.name,
            )
        self._go_to(run, progress)
        self._last_step = None

    def counts(self) -> dict[str, dict[str, int]]:
        """By task: the `examples` and `tokens` delivered so far, and the `trimmed_tokens`.

        A task of conversations also has how many were `shortened` and `dropped` for their length.
        With `global_batch_size` they are those of all hosts together.
        """
        self._arguments.check_knows_tasks()
        rows = zip(self.task_names, self._feed.delivered().tolist(), strict=True)
        pipelines = self._run.mix.pipelines
        counts = {name: dict(zip(COUNTS, row, strict=True)) for name, row in rows}
        for name, own in counts.items():
            is_chat = name in pipelines and has_mask(pipelines[name].task.output_features)
            if not (is_chat or own["shortened"] or own["dropped"]):
                del own["shortened"], own["dropped"]
        return counts

    def as_torch(self, rows: bool = False) -> "TorchDataset":
        """A PyTorch `IterableDataset` of the batches, which moves this loader.

        Args:
            rows: whether to give each batch row by row, as transformers' `Trainer` needs.
        """
        from tasks.loading.torch_dataset import TorchDataset  # PyTorch is optional.

        def start_again() -> None:
            self._opened = None

        is_divided = self._arguments.request.host.count > 1
        return TorchDataset(self, start_again, rows and self._is_batched, is_divided)

    def as_dataset(self) -> tf.data.Dataset:
        """The batches from here on. Each pass over it starts here, and none moves this loader."""
        origin = self._copy()
        probe = origin._copy()
        first = next(probe, None)
        if first is None:
            raise TaskcacheError("The loader has no batches left.")
        fixed = int(self._is_batched and not self._arguments.max_tokens)

        def spec(array: np.ndarray) -> tf.TensorSpec:
            varying = [*array.shape[:fixed], *[None] * (array.ndim - fixed)]
            shape = array.shape if self._run.has_fixed_shapes else varying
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
        if self._opened:
            self._feed.close()
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _run(self) -> Run:
        return self._open()[0]

    @property
    def _feed(self) -> Feed:
        return self._open()[1]

    def _open(self) -> tuple[Run, Feed]:
        if self._opened is None:
            run = self._run_on({})
            self._opened = run, run.feed(run.start())
        return self._opened

    def _run_on(self, builds: Mapping[str, str]) -> Run:
        if isinstance(self._latest, Run) and self._latest.choices.agree_with(builds):
            return self._latest
        run = Run(self._arguments, builds)
        if not builds:
            self._latest = run
        return run

    def _go_to(self, run: Run, progress: Progress) -> None:
        self._opened, self._is_closed, self._is_started = (run, run.feed(progress)), False, False

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._go_to(self._run, self._feed.progress())
        return other

    def _take_step(self, fetches: bool) -> Batch | None:
        """The next batch, which is empty unless it is fetched; None at the end."""
        if self._is_closed:
            raise TaskcacheError("The loader is closed.")
        if os.getpid() != self._made_in_process:
            self._move_to_this_process()
        run, feed = self._open()
        self._is_started = True
        try:
            if (step := feed.next_step(fetches)) is None:
                return None
            batch = step.batch() if fetches else {}
        except BaseException:
            # An error or Ctrl-C ends the background work, which must not pass for the data's end.
            feed.close()
            self._go_to(run, feed.progress())
            raise
        feed.accept(step)
        self._last_step = step
        return batch

    def _move_to_this_process(self) -> None:
        """After a fork, which copies the loader and none of its threads."""
        remedy = "Iterate it in the process that made it. It reads ahead on a thread of its own."
        if _dataloader_workers() > 1:
            cause = (
                "Each worker of a DataLoader would get a copy of the Loader, with the same batches."
            )
            raise TaskcacheError(cause, remedy=remedy)
        if self._is_started:
            raise TaskcacheError(
                "The Loader was started before this process forked.", remedy=remedy
            )
        self._made_in_process = os.getpid()


def _dataloader_workers() -> int:
    """How many there are, if this process is one of a PyTorch `DataLoader`'s; else 0."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return worker.num_workers if worker else 0
