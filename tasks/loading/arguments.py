"""The arguments of a `Loader`, checked, and what follows from them alone."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import seqio

from tasks.batching import converters
from tasks.batching.causal_lm import CausalLM
from tasks.bridge.descriptions import Description, MixtureDescription, TaskDescription
from tasks.errors import TaskcacheError
from tasks.reading.request import Host, Request


@dataclasses.dataclass(frozen=True)
class Arguments:
    """As `Loader` describes them. `request` has those that `get_dataset` takes too."""

    provider: Description
    request: Request
    converter: seqio.FeatureConverter | None
    seed: int | None  # None if it was not given.
    shared_seed: int
    batch_size: int | None
    global_batch_size: int | None
    max_tokens: int | None
    round_shapes: bool
    task_ids: bool

    def __post_init__(self) -> None:
        if not isinstance(self.converter, seqio.FeatureConverter | None):
            raise TaskcacheError(
                "feature_converter must be a seqio.FeatureConverter or None, but is"
                f" {self.converter!r}."
            )
        if isinstance(self.provider, MixtureDescription) and self.provider.has_own_get_dataset:
            raise TaskcacheError(
                f"The class of '{self.provider.name}' has a get_dataset of its own, which a Loader"
                " would bypass."
            )
        self._check_batch_sizes()
        if self.global_batch_size:
            self._check_global_stream()
        if self.max_tokens:
            self._check_token_budget()
        elif self.round_shapes:
            raise TaskcacheError("round_shapes is for batches under max_tokens.")
        if self.task_ids:
            self.check_knows_tasks()
            if "targets" not in self.lengths:
                raise TaskcacheError("task_ids=True needs a length for 'targets'.")

    @property
    def lengths(self) -> dict[str, int]:
        """By feature."""
        return dict(self.request.sequence_length or {})

    @property
    def sample_fn(self) -> seqio.SampleFn | None:
        """The mixture's, if it has its own."""
        return self.provider.sample_fn if isinstance(self.provider, MixtureDescription) else None

    @property
    def has_foreign_converter(self) -> bool:
        """Whether the converter can only run in tf.data."""
        return self.converter is not None and not converters.runs_on_chunks(self.converter)

    @property
    def in_tf_data(self) -> bool:
        """Whether the mixed examples pass through tf.data."""
        return self.has_foreign_converter or self.sample_fn is not None

    @property
    def is_shared(self) -> bool:
        """Whether all hosts plan one stream. On a finite pass, all then end together."""
        is_finite = self.request.num_epochs is not None
        return bool(self.global_batch_size) or (is_finite and self.request.host.count > 1)

    @property
    def stream_seed(self) -> int:
        """Seeds all that this host reads."""
        return self.shared_seed if self.is_shared else self.seed or 0

    @property
    def readers(self) -> Host:
        """This host among those that share its stream."""
        return self.request.host if self.is_shared else Host()

    @property
    def slots_per_batch(self) -> int:
        """For this host."""
        return (self.global_batch_size or 0) // self.request.host.count or self.batch_size or 1

    @property
    def stream_request(self) -> Request:
        """What the tasks are asked for."""
        # As in seqio, a converter of the user's sees all of a task's features.
        sees_all = self.has_foreign_converter and isinstance(self.provider, TaskDescription)
        return dataclasses.replace(
            self.request,
            shard_info=None if self.is_shared else self.request.shard_info,
            keep=None if sees_all else list(self.lengths),
            for_groups=not self.in_tf_data,
            is_replayed=self.in_tf_data,
            readers=self.readers.count,
            is_causal=isinstance(self.converter, CausalLM),
        )

    def saved(self) -> dict[str, Any]:
        """Those that a state must have been saved with."""
        request = self.request
        common = {
            "shared_seed": self.shared_seed,
            "task_feature_lengths": self.lengths,
            "dataset_split": request.split,
            "use_cached": bool(request.use_cached),
            "shuffle": bool(request.shuffle),
            "num_epochs": request.num_epochs and int(request.num_epochs),
            "trim_output_features": bool(request.trim),
        }
        if self.global_batch_size:
            return common
        return common | {
            "seed": self.seed or 0,
            "num_shards": request.host.count,
            "shard_index": request.host.index,
            "batch_size": self.batch_size and int(self.batch_size),
            "max_tokens": self.max_tokens and int(self.max_tokens),
            "round_shapes": bool(self.round_shapes),
        }

    def check_knows_tasks(self) -> None:
        """Raises unless the loader can tell which task a token is from."""
        if self.in_tf_data:
            raise TaskcacheError(
                "With this feature converter or sample_fn, a loader cannot tell an example's task."
            )

    def _check_batch_sizes(self) -> None:
        names = ("batch_size", "global_batch_size", "max_tokens")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        for name, value in given.items():
            if not isinstance(value, numbers.Integral) or value < 1:
                raise TaskcacheError(f"{name} must be a whole number, 1 or more, but is {value!r}.")
        if len(given) > 1:
            raise TaskcacheError(f"Give {' or '.join(given)}, not both.")

    def _check_global_stream(self) -> None:
        size, hosts = self.global_batch_size or 0, self.request.host.count
        if size % hosts:
            raise TaskcacheError(f"global_batch_size={size} cannot be divided among {hosts} hosts.")
        if self.seed is not None:
            raise TaskcacheError(
                "global_batch_size takes shared_seed= in place of seed=. It must be the same on all"
                " hosts, so do not add the rank to it."
            )
        if self.sample_fn:
            raise TaskcacheError(
                f"global_batch_size cannot be used with the sample_fn of '{self.provider.name}',"
                " which may draw differently on each host. Leave it out, or give batch_size."
            )

    def _check_token_budget(self) -> None:
        if self.converter is not None and self.converter.pack:
            raise TaskcacheError(
                "max_tokens pads examples, so its converter needs pack=False. Packed rows need a"
                " batch_size."
            )
        if not 0 < sum(self.lengths.values()) <= (self.max_tokens or 0):
            raise TaskcacheError(
                f"max_tokens={self.max_tokens} needs lengths whose sum is no larger, but has"
                f" {self.lengths}."
            )
        if self.has_foreign_converter:
            raise TaskcacheError(
                "max_tokens needs CausalLM, seqio's LM, PrefixLM or EncDec converter, or None."
            )


def checked_lengths(lengths: Any) -> dict[str, int]:
    """The argument `task_feature_lengths`."""
    if not isinstance(lengths, Mapping | None):
        raise TaskcacheError(f"Lengths are a dict, as {{'targets': 512}}, but are {lengths!r}.")
    return {name: int(length) for name, length in (lengths or {}).items()}


def checked_seed(name: str, seed: Any) -> int:
    """None is refused, since such a run could not be resumed."""
    if not isinstance(seed, numbers.Integral):
        raise TaskcacheError(f"{name} must be a whole number, but is {seed!r}.")
    return int(seed)
