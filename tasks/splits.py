"""Which splits are for training."""


def is_training(split: str) -> bool:
    """A training split is cached shuffled. Others keep the source's order, for evaluation."""
    return "train" in split.lower()
