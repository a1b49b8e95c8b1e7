"""The arithmetic of rates."""

import numpy as np


def tempered(size: float, temperature: float, maximum: float | None, scale: float) -> float:
    """As in seqio: scale, then cap, then take the root."""
    size *= scale
    return (min(size, maximum) if maximum else size) ** (1 / temperature)


def unimax(caps: np.ndarray, budget: float) -> np.ndarray:
    """Spreads a budget as evenly as the caps allow (Chung et al.

    2023, arXiv:2304.09151, algorithm 1).
    """
    spent = np.zeros(len(caps))
    for visited, index in enumerate(np.argsort(caps, kind="stable")):
        spent[index] = min(caps[index], budget / (len(caps) - visited))
        budget -= spent[index]
    return spent
