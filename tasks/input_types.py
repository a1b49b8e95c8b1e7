"""The types of the fields that a `tasks.provider` yields, after PaddlePaddle's PyDataProvider2.

`_sequence` is a list of the plain type, and `_sub_sequence` a list of such lists.
"""

from tasks.sources.fields import InputType


def text() -> InputType:
    """A string, to be tokenized if the task has a vocabulary."""
    return InputType("text", 0, 0)


def integer_value(value_range: int) -> InputType:
    """A whole number from 0 to `value_range - 1`."""
    return InputType("integer_value", value_range, 0)


def integer_value_sequence(value_range: int) -> InputType:
    """A list of whole numbers from 0 to `value_range - 1`."""
    return InputType("integer_value", value_range, 1)


def integer_value_sub_sequence(value_range: int) -> InputType:
    """A list of lists of whole numbers from 0 to `value_range - 1`."""
    return InputType("integer_value", value_range, 2)


def dense_vector(dim: int) -> InputType:
    """`dim` floats."""
    return InputType("dense_vector", dim, 0)


def dense_vector_sequence(dim: int) -> InputType:
    """A list of vectors of `dim` floats."""
    return InputType("dense_vector", dim, 1)


def dense_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of vectors of `dim` floats."""
    return InputType("dense_vector", dim, 2)


def sparse_binary_vector(dim: int) -> InputType:
    """The distinct places, below `dim`, where a vector is 1."""
    return InputType("sparse_binary_vector", dim, 0)


def sparse_binary_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_binary_vector`s."""
    return InputType("sparse_binary_vector", dim, 1)


def sparse_binary_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_binary_vector`s."""
    return InputType("sparse_binary_vector", dim, 2)


def sparse_vector(dim: int) -> InputType:
    """`(place, value)` pairs with distinct places below `dim`.

    They become the features NAME and NAME_values.
    """
    return InputType("sparse_vector", dim, 0)


def sparse_vector_sequence(dim: int) -> InputType:
    """A list of `sparse_vector`s."""
    return InputType("sparse_vector", dim, 1)


def sparse_vector_sub_sequence(dim: int) -> InputType:
    """A list of lists of `sparse_vector`s."""
    return InputType("sparse_vector", dim, 2)
