"""An *outline* is a chunk with spans in place of tokens. This makes them, and fills them in.

A span's source is one sequence of one cached example, which is called a document here. A scalar
feature stands as the number of its document.
"""

import concurrent.futures

import numpy as np
import pyarrow as pa

from tasks.cache.records import Records
from tasks.core import chunks, spans
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.core.spans import LENGTH, SOURCE, START
from tasks.errors import TaskcacheError
from tasks.preprocessors.running import Steps
from tasks.preprocessors.tokens import PRETOKENIZED

_TOKENS = pa.large_list(pa.int32())
# Records are read this much at a time, since most of their bytes may be text that is not kept.
_READ_BYTES, _READ_THREADS = 8 << 20, 2


def suffice(records: Records, steps: Steps) -> bool:
    """Whether the steps' work on these examples can be planned from their lengths."""
    schema, sequences = records.schema, _sequences(records)
    if not sequences or any(name.endswith(PRETOKENIZED) for name in schema.names):
        return False
    if any(
        name not in records.measured or schema.field(name).type != _TOKENS for name in sequences
    ):
        return False
    return steps.run_on_spans(of_documents(records, np.zeros(0, np.int64)))


def of_documents(records: Records, numbers: np.ndarray) -> Chunk:
    """The outline of some cached examples."""
    names, lengths = _sequences(records), records.lengths(numbers)
    columns = dict.fromkeys(records.schema.names, numbers)
    for sequence, name in enumerate(names):
        columns[name] = spans.whole(numbers * len(names) + sequence, lengths[name])
    return pa.record_batch(columns)


def _sequences(records: Records) -> list[str]:
    return [field.name for field in records.schema if pa.types.is_nested(field.type)]


class Fetcher:
    """Fills in parts of one window's outline, and keeps the documents that it reads for that."""

    def __init__(self, records: Records, window: Chunk, readers: int) -> None:
        """`readers` is the number of hosts among which the window's examples are divided."""
        self._records, self._window = records, window
        self._sequences = _sequences(records)
        self._picks = records.pays_to_pick(readers)
        self._parts: list[Chunk] = []
        # The documents that have been read, in ascending order, each with its part and row.
        self._numbers, self._part_of, self._row_of = np.zeros((3, 0), np.int64)

    def __call__(self, outline: Chunk) -> Chunk:
        if outline.num_rows and (self._picks or not self._parts):
            self._read(self._documents_of(outline if self._picks else self._window))
        columns = chunks.columns_of(outline)
        for name, column in columns.items():
            if column.type == spans.TYPE:
                columns[name] = self._tokens(column)
            elif self._is_scalar(name, column):
                columns[name] = self._scalars(name, column.to_numpy())
        return pa.record_batch(columns)

    def _is_scalar(self, name: str, column: pa.Array) -> bool:
        return name in self._records.schema.names and not pa.types.is_nested(column.type)

    def _documents_of(self, outline: Chunk) -> np.ndarray:
        found = [np.zeros(0, np.int64)]
        for name, column in chunks.columns_of(outline).items():
            if column.type == spans.TYPE:
                sources = spans.to_table(column)[0][:, SOURCE]
                found.append(sources[sources >= 0] // len(self._sequences))
            elif self._is_scalar(name, column):
                found.append(column.to_numpy())
        numbers = np.sort(np.concatenate(found))
        return numbers[np.diff(numbers, prepend=-1) > 0]

    def _read(self, numbers: np.ndarray) -> None:
        known = np.append(self._numbers, -1)[np.searchsorted(self._numbers, numbers)]
        numbers = numbers[known != numbers]
        size = max(1, int(_READ_BYTES / self._records.mean_bytes))
        parts, rows = np.divmod(np.arange(len(numbers)), size)
        places = np.searchsorted(self._numbers, numbers)
        slices = [numbers[at : at + size] for at in range(0, len(numbers), size)]
        with concurrent.futures.ThreadPoolExecutor(_READ_THREADS) as pool:
            new_parts = list((pool.map if len(slices) > 1 else map)(self._records.read, slices))
        self._numbers = np.insert(self._numbers, places, numbers)
        self._part_of = np.insert(self._part_of, places, len(self._parts) + parts)
        self._row_of = np.insert(self._row_of, places, rows)
        self._parts += new_parts

    def _tokens(self, column: pa.Array) -> pa.Array:
        from tasks.reading import kernels

        table, bounds = spans.to_table(column)
        targets = offsets_of(table[:, LENGTH])
        tokens = chunks.allocate(targets[-1], np.int32)
        is_given = table[:, SOURCE] < 0
        given = spans.token_source(table[is_given, SOURCE])
        kernels.fill_ranges(given, table[is_given, LENGTH], tokens, targets[:-1][is_given])
        table, places = table[~is_given], targets[:-1][~is_given]
        documents, sequences = np.divmod(table[:, SOURCE], len(self._sequences))
        found = np.searchsorted(self._numbers, documents)
        columns = self._part_of[found] * len(self._sequences) + sequences
        for number in np.flatnonzero(np.bincount(columns)).tolist():
            part, sequence = divmod(number, len(self._sequences))
            ids, offsets = chunks.rows(self._parts[part].column(self._sequences[sequence]))
            own = np.flatnonzero(columns == number)
            rows, lengths = self._row_of[found[own]], table[own, LENGTH]
            starts = offsets[rows] + table[own, START]
            if (starts + lengths > offsets[rows + 1]).any():
                raise TaskcacheError("A cached example is shorter than the cache's index says.")
            kernels.copy_ranges(ids, starts, lengths, tokens, places[own])
        return chunks.from_rows(tokens, targets[bounds])

    def _scalars(self, name: str, documents: np.ndarray) -> pa.Array:
        found = np.searchsorted(self._numbers, documents)
        firsts = offsets_of([part.num_rows for part in self._parts])
        columns = [part.column(name) for part in self._parts]
        values = pa.chunked_array(columns, self._records.schema.field(name).type).combine_chunks()
        return values.take(firsts[self._part_of[found]] + self._row_of[found])
