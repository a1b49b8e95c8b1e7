"""Joins documents end to end, and cuts them into windows. What is left waits for the next chunk."""

import base64
import zlib

import numpy as np
import pyarrow as pa

from tasks.core import chunks, spans
from tasks.core.chunks import Chunk
from tasks.core.ranges import concatenated_ranges, offsets_of
from tasks.preprocessors import steps
from tasks.preprocessors.steps import ORIGIN, ChunkCall
from tasks.preprocessors.tokens import token_column


def windows(chunk: Chunk, feature: str, size: int, call: ChunkCall) -> Chunk:
    """All of a feature's tokens in rows of `size`, each with the origins of its documents."""
    kind = pa.large_list(pa.type_for_alias(call.carry.pop("type", "int32")))
    if not chunk.num_rows and call.carry and feature not in chunk.schema.names:
        chunk = chunks.with_columns(chunk, {feature: pa.array([], kind)})  # A step gave nothing.
    documents = token_column(chunk, feature, "Joining documents")
    waiting = _from_text(call.carry.pop("tokens", None), documents.type)
    documents = pa.concat_arrays([waiting, documents]) if len(waiting) else documents
    offsets = chunks.token_offsets(documents)
    end = offsets[-1] if call.last else offsets[-1] // size * size
    # The last row is what is left.
    cuts = np.append(np.arange(0, end, size), [end, offsets[-1]])
    columns = {feature: chunks.recut(documents, cuts)}
    carried_origins = call.carry.pop("origins", [])
    if ORIGIN in chunk.schema.names:
        columns[ORIGIN] = _origins(chunk, [carried_origins] * len(waiting), offsets, cuts)
    if end < offsets[-1]:
        call.carry["tokens"] = _to_text(columns[feature][-1:])
        if documents.type != spans.TYPE:
            call.carry["type"] = str(documents.type.value_type)
        call.carry["origins"] = columns[ORIGIN][-1].as_py() if ORIGIN in columns else []
    return pa.record_batch(columns).slice(0, len(cuts) - 2)


def _origins(
    chunk: Chunk, carried: list[list[int]], offsets: np.ndarray, cuts: np.ndarray
) -> pa.Array:
    """For each row between `cuts`, the origins of the documents between `offsets` that it meets."""
    origins, bounds = steps.origins_of(chunk)
    for before in carried:
        origins = np.append(np.array(before, np.int64), origins)
        bounds = np.append(0, bounds + len(before))
    firsts = bounds[np.searchsorted(offsets, cuts[:-1], side="right") - 1]
    counts = np.maximum(bounds[np.searchsorted(offsets, cuts[1:])] - firsts, 0)
    return chunks.from_rows(origins[concatenated_ranges(firsts, counts)], offsets_of(counts))


def _to_text(row: pa.Array) -> str:
    values, _ = spans.to_table(row) if row.type == spans.TYPE else chunks.rows(row)
    return base64.b85encode(zlib.compress(values.tobytes())).decode()


def _from_text(text: str | None, kind: pa.DataType) -> pa.Array:
    if text is None:
        return pa.array([], kind)
    data = zlib.decompress(base64.b85decode(text))
    count = len(data) // kind.value_type.byte_width
    values = pa.Array.from_buffers(kind.value_type, count, [None, pa.py_buffer(data)])
    return pa.LargeListArray.from_arrays([0, count], values)
