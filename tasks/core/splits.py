"""Which splits are for training."""

from collections.abc import Collection


def is_training(split: str) -> bool:
    """A training split is cached shuffled. Others keep the source's order, for evaluation."""
    return "train" in split.lower()


def default_split(splits: Collection[str]) -> str:
    """The split to show when none was asked for."""
    return "train" if "train" in splits else min(splits)
