"""Rate functions over the cache's stats.

In a `tasks.Mixture` a rate sets the share of its own unit that the model receives. In a plain
`seqio.Mixture` it is one more rate function, and so sets a share of examples.
"""

from tasks.mixing.rates import Characters, Examples, Tokens, UniMax

__all__ = ["Characters", "Examples", "Tokens", "UniMax"]
