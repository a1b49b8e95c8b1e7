"""Translates between a chunk's schema and a dataset's `element_spec`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tasks.core import chunks
from tasks.errors import TaskcacheError


class UnchunkableError(TaskcacheError):
    """A dataset whose elements no chunk can hold."""


def schema_of(spec: Any) -> pa.Schema:
    """The schema of chunks that hold a dataset's elements."""
    fields = []
    for name, feature in checked_features(spec).items():
        if shape_is_open(feature):
            raise UnchunkableError(
                f"Feature '{name}' has the shape {feature.shape}, and only its first dimension may"
                " be unknown. Set its shape with tf.ensure_shape, or make it a tf.RaggedTensor."
            )
        varying = getattr(feature, "ragged_rank", 0) + 1 if feature.shape.rank else 0
        levels = [np.zeros(1, np.int64)] * varying
        fields.append(
            (
                name,
                chunks.nest(
                    pa.array([], _leaf(feature.dtype)), levels, feature.shape[varying:]
                ).type,
            )
        )
    return pa.schema(fields)


def spec_of(schema: pa.Schema) -> dict[str, tf.TypeSpec]:
    """The `element_spec` of the examples in chunks of this schema."""
    specs = {}
    for field in schema:
        shape, leaf = chunks.shape_of(field.type)
        ragged_rank = shape.count(None) - 1
        if ragged_rank > 0:
            specs[field.name] = tf.RaggedTensorSpec(shape, dtype_of(leaf), ragged_rank)
        else:
            specs[field.name] = tf.TensorSpec(shape, dtype_of(leaf))
    return specs


def dtype_of(leaf: pa.DataType) -> tf.DType:
    """TensorFlow's name for the type of a column's values."""
    return tf.string if leaf == chunks.TEXT else tf.as_dtype(leaf.to_pandas_dtype())


def is_chunkable(spec: Any) -> bool:
    """Whether a chunk can hold a feature."""
    try:
        schema_of({"feature": spec})
    except UnchunkableError:
        return False
    return True


def checked_features(spec: Any) -> Mapping[str, tf.TensorSpec | tf.RaggedTensorSpec]:
    """The spec, unless it is other than a dict of tensors of types that a chunk can hold."""
    if not isinstance(spec, Mapping) or not spec:
        raise UnchunkableError(
            f"An example must be a dict of features, such as {{'targets': text}}, but is {spec}."
        )
    for name, feature in spec.items():
        if not isinstance(feature, tf.TensorSpec | tf.RaggedTensorSpec):
            raise UnchunkableError(
                f"Feature '{name}' is {feature}, not a dense or ragged tensor. Convert or drop it"
                " in a preprocessor."
            )
        dtype = feature.dtype
        others = (tf.string, tf.bool, tf.float16, tf.float32, tf.float64)
        if not dtype.is_integer and dtype not in others:
            raise UnchunkableError(
                f"Feature '{name}' has the type {dtype.name}. Cast or drop it in a preprocessor."
            )
    return spec


def shape_is_open(spec: tf.TensorSpec | tf.RaggedTensorSpec) -> bool:
    """Whether the rank, or a dimension that must be fixed, is known only at run time."""
    return (
        spec.shape.rank is None
        or not spec.shape[getattr(spec, "ragged_rank", 0) + 1 :].is_fully_defined()
    )


def _leaf(dtype: tf.DType) -> pa.DataType:
    return chunks.TEXT if dtype == tf.string else pa.from_numpy_dtype(dtype.as_numpy_dtype)
