"""Checks the arguments of a `Loader`."""

import numbers
from collections.abc import Mapping
from typing import Any

import seqio

from tasks.errors import TaskcacheError


def check_batching(
    converter: Any,
    lengths: Mapping[str, int],
    seed: Any,
    batch_size: Any,
    max_tokens: Any,
    round_shapes: bool,
) -> None:
    """Raises unless the arguments describe one way to make batches."""
    if not isinstance(converter, seqio.FeatureConverter | None):
        raise TaskcacheError(
            f"feature_converter must be a seqio.FeatureConverter or None, but is {converter!r}."
        )
    if not isinstance(seed, numbers.Integral):
        raise TaskcacheError(f"seed must be a whole number, but is {seed!r}.")
    for name, value in (("batch_size", batch_size), ("max_tokens", max_tokens)):
        if value is not None and (not isinstance(value, numbers.Integral) or value < 1):
            raise TaskcacheError(f"{name} must be a whole number, 1 or more, but is {value!r}.")
    if max_tokens is None:
        if round_shapes:
            raise TaskcacheError("round_shapes is for batches under max_tokens.")
    elif batch_size is not None:
        raise TaskcacheError("Give batch_size or max_tokens, not both.")
    elif converter is not None and converter.pack:
        raise TaskcacheError(
            "max_tokens pads examples, so its converter needs pack=False. Packed rows need a"
            " batch_size."
        )
    elif not 0 < sum(lengths.values()) <= max_tokens:
        raise TaskcacheError(
            f"max_tokens={max_tokens} needs lengths whose sum is no larger, but has"
            f" {dict(lengths)}."
        )


def check_sequences(
    name: str, features: Mapping[str, seqio.Feature], lengths: Mapping[str, int]
) -> None:
    """Raises for a length of something that is no sequence of the task or mixture `name`."""
    for feature in lengths:
        if feature not in features or not features[feature].rank:
            raise TaskcacheError(
                f"'{name}' has no sequence '{feature}'; its features are {list(features)}."
            )
