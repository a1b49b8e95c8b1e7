"""How a feature is described in seqio's `info.SPLIT.json`, and under which keys it is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import seqio

from tasks.bridge import tf_specs
from tasks.core import chunks
from tasks.errors import TaskcacheError

# The types that seqio's reader can parse.
DTYPES = {
    "string": chunks.TEXT,
    "int32": pa.int32(),
    "int64": pa.int64(),
    "float32": pa.float32(),
    "bool": pa.bool_(),
}
# The fields of `tf.train.Feature`.
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3


def describe(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """The "features" of the info file."""
    described = {}
    for field in schema:
        shape, leaf = chunks.shape_of(field.type)
        dtype = tf_specs.dtype_of(leaf).name
        if dtype not in DTYPES:
            raise TaskcacheError(
                f"Feature '{field.name}' is {dtype}, and a cache holds only {', '.join(DTYPES)}."
                " Cast or drop it before the cache."
            )
        described[field.name] = {"shape": shape, "dtype": dtype}
    return described


def schema_of(info: Mapping[str, Any]) -> pa.Schema:
    """The schema of the chunks in a split with this info file."""
    fields = []
    for name, feature in sorted(info["features"].items()):
        # Before it wrote its version, seqio recorded int32 as int64.
        dtype = feature["dtype"]
        if dtype == "int64" and "seqio_version" not in info:
            dtype = "int32"
        if dtype not in DTYPES:
            raise TaskcacheError(
                f"The cached feature '{name}' is {dtype}, which neither seqio nor we can read."
            )
        levels, inner = dimensions(feature["shape"])
        column = chunks.nest(
            pa.array([], DTYPES[dtype]), [np.zeros(1, np.int64)] * len(levels), inner
        )
        fields.append((name, column.type))
    return pa.schema(fields)


def dimensions(shape: list[int | None]) -> tuple[list[int | None], list[int]]:
    """A shape's leading dimensions, which a chunk lets vary, and its fixed ones below them."""
    varying = max(
        (index + 1 for index, size in enumerate(shape) if size is None), default=min(1, len(shape))
    )
    return shape[:varying], [size for size in shape[varying:] if size is not None]


def lengths_key(name: str, level: int) -> str:
    """The key of the row lengths of a ragged feature's inner dimension, counted from 0."""
    return seqio.tfexample_ragged_length_key(name, level)
