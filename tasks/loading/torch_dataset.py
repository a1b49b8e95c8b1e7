"""A loader as a PyTorch dataset. Importing this imports PyTorch."""

import json
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from tasks.batching.datasets import Batch
from tasks.errors import TaskcacheError

# Accelerate's classes that divide what one dataset gives among all processes.
_DIVIDING = ("DataLoaderDispatcher.", "IterableDatasetShard.")


class _Loader(Protocol):
    def __iter__(self) -> Iterator[Batch]: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Any], allow: Collection[str]) -> None: ...


class TorchDataset(torch.utils.data.IterableDataset):
    """A loop over it goes on where the last one stopped, or starts again after the end."""

    def __init__(
        self, loader: _Loader, start_again: Callable[[], None], in_rows: bool, is_divided: bool
    ) -> None:
        """`is_divided` says that the loader gives one host's part."""
        self._loader, self._start_again = loader, start_again
        self._in_rows, self._is_divided = in_rows, is_divided
        self._rows: list[dict[str, Any]] = []  # What is left of a batch, last row first.
        self._has_ended = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_caller()
        if self._has_ended:
            self._start_again()
            self._has_ended = False
        yield from self._rest_of_batch()
        for batch in self._loader:
            tensors = {name: _tensor(array) for name, array in batch.items()}
            self._rows = [tensors]
            if self._in_rows:
                rows = zip(*tensors.values(), strict=True)
                self._rows = [dict(zip(tensors, row, strict=True)) for row in rows][::-1]
            yield from self._rest_of_batch()
        self._has_ended = True

    def state_dict(self) -> dict[str, Any]:
        """The loader's state is one string in it, which any kind of checkpoint can hold."""
        if self._rows:
            raise TaskcacheError("A state can be saved only after the last row of a batch.")
        return {"loader": json.dumps(self._loader.get_state()), "has_ended": self._has_ended}

    def load_state_dict(self, state: Mapping[str, Any], allow: Collection[str] = ()) -> None:
        """As `Loader.set_state`."""
        if not isinstance(state, Mapping) or not isinstance(state.get("loader"), str):
            raise TaskcacheError(f"This is not what state_dict returns: {state!r:.80}")
        self._loader.set_state(json.loads(state["loader"]), allow)
        self._rows, self._has_ended = [], bool(state.get("has_ended"))

    def __reduce__(self) -> NoReturn:
        raise _no_workers()

    def _rest_of_batch(self) -> Iterator[dict[str, Any]]:
        while self._rows:
            yield self._rows.pop()

    def _check_caller(self) -> None:
        if torch.utils.data.get_worker_info() is not None:
            raise _no_workers()
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        for frame in frames:
            if frame.f_code.co_qualname == "_IterableDatasetFetcher.fetch":
                _check_collator(frame.f_locals["self"].collate_fn)
        callers = (frame.f_code.co_qualname for frame in frames)
        if self._is_divided and any(name.startswith(_DIVIDING) for name in callers):
            raise TaskcacheError(
                "Trainer and Accelerate divide a dataset among the processes themselves, so with"
                " shard_info most of the data would never be read.",
                remedy="Leave out shard_info, or do not give the DataLoader to Accelerate.",
            )


def _check_collator(collator: Any) -> None:
    """Trainer wraps its collator, and chooses a padding one if it is given a tokenizer."""
    collator = getattr(collator, "data_collator", collator)
    if type(collator).__module__.startswith("transformers.") and hasattr(collator, "tokenizer"):
        raise TaskcacheError(
            f"{type(collator).__name__} would add an attention mask, with which attention crosses"
            " from one packed document to the next. The rows are padded already.",
            remedy="Give data_collator=transformers.default_data_collator.",
        )


def _tensor(array: np.ndarray) -> Any:
    """Text stays as it is."""
    return array.tolist() if array.dtype == object else torch.from_numpy(array)


def _no_workers() -> TaskcacheError:
    return TaskcacheError(
        "A Loader cannot be copied into the workers of a DataLoader: its state would stand still,"
        " and several would give the same batches.",
        remedy="Give num_workers=0. It reads ahead on a thread of its own.",
    )
