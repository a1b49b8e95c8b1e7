"""Each example's row in the index, against the files that it came from."""

import csv
import gzip
import io
import json

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqio
import tensorflow as tf
from hypothesis import strategies as st

import tasks
from tasks import preprocessors
from tasks.cache.records import Records
from tasks.sources.bad_rows import RowCounts
from tests import helpers
from tests.helpers import write

CACHED = [seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
# Every tenth is blank, and each of the others says where it is.
LINES = ["" if n % 10 == 0 else f"{n} " + "x" * (n % 90) for n in range(1, 16_001)]


def indexed(tool, source, steps=(), split="train"):
    """Each cached example's text and origin, once its row is known to fit its record."""
    task = tasks.Task("a", source, preprocessors=[*steps, *CACHED], vocabulary="bytes")
    tasks.register(task)
    tool("--min_shards=3")
    build = helpers.build_of(task)
    blocks = build.index(split).blocks
    numbers = np.arange(len(blocks))
    messages = build.blocks(list(build.shards(split)), blocks)
    ids = build.parser(split)(messages).column("targets").to_pylist()
    rows = build.rows(split, numbers)
    assert rows["lengths:targets"].tolist() == list(map(len, ids))
    assert (rows["bytes"] == messages.spans[:, 1] - messages.spans[:, 0] + 16).all()
    return list(
        zip(
            map(helpers.decode, ids),
            Records(build, split).origins(np.arange(len(ids))),
            strict=True,
        )
    )


def parquet_bytes():
    file = io.BytesIO()
    table = pa.table({"text": [line or None for line in LINES]})
    pq.write_table(table, file, row_group_size=900, compression=None)
    return file.getvalue()


@tasks.provider({"targets": tasks.input_types.text()})
def each_line(settings, name):
    yield from (line or 0 for line in LINES)


SOURCES = {
    "text": lambda: tasks.Text(write("f", LINES)),
    "crlf": lambda: tasks.Text(write("f", "\r\n".join(LINES))),
    "cr": lambda: tasks.Text(write("f", "\r".join(LINES))),
    "gzip": lambda: tasks.Text(write("f.gz", gzip.compress("\n".join(LINES).encode()))),
    "holdout": lambda: tasks.Text(write("f", LINES), holdout={"test": 0.5}),
    "json": lambda: tasks.JsonLines(write("f", [x and json.dumps({"text": x}) for x in LINES])),
    "bad json": lambda: tasks.JsonLines(
        write("f", [json.dumps({"text": x or None}) for x in LINES]), on_bad_row="skip"
    ),
    "table": lambda: tasks.Table(write("f", LINES), names=["text"]),
    "parquet": lambda: tasks.Parquet(write("f", parquet_bytes()), on_bad_row="skip"),
    "provider": lambda: tasks.Provider(each_line, write("f", ""), on_bad_row="skip"),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_gives_the_line_or_row(tool, kind):
    found = indexed(tool, SOURCES[kind]())
    assert len(found) > 7000
    assert all(file[0] == "f" and LINES[line - 1] == text for text, (file, line) in found)


@seqio.map_over_dataset
def renamed(example):
    return {"targets": example["targets"]}


@seqio.map_over_dataset(num_seeds=1)
def seeded(example, seed):
    return example


def short(dataset):
    return dataset.filter(lambda example: tf.strings.length(example["targets"]) < 50)


@pytest.mark.parametrize(
    ("step", "knows_lines"),
    [(renamed, True), (seeded, True), (short, False), (preprocessors.per_example(short), False)],
)
def test_steps_keep_the_origins_that_they_can_and_make_up_none(tool, step, knows_lines):
    for name in "ab":
        write(f"data/{name}", [line and f"{name}{line}" for line in LINES[:12_000]])
    found = indexed(tool, tasks.Text("data/*"), [step])
    for text, (file, line) in found:
        assert file in (f"data/{text[0]}", None)
        assert line == (int(text[1:].split()[0]) if knows_lines else None)
    assert sum(file is not None for _, (file, _) in found) > len(found) / 2


def test_a_seqio_source_gives_its_shard_and_row(tool):
    source = seqio.TextLineDataSource({"train": write("f", ["a", "b", "c"])})
    found = indexed(tool, source, [seqio.map_over_dataset(lambda line: {"targets": line})])
    assert sorted(found) == [("a", ("f", 1)), ("b", ("f", 2)), ("c", ("f", 3))]


@hypothesis.given(
    st.lists(st.tuples(st.text("ab\n", max_size=5), st.text("ab\n", max_size=5), st.booleans()))
)
def test_a_tables_row_is_at_the_line_where_it_starts(rows):
    file, expected = io.StringIO("text,other\n"), []
    file.seek(0, io.SEEK_END)
    for text, other, is_spaced in rows:
        file.write("\n" * is_spaced)
        expected.append(file.getvalue().count("\n") + 1)
        csv.writer(file, lineterminator="\n").writerow([text + "c" * 20 + text, other])
    source = tasks.Table(write("f.csv", file.getvalue()))
    (piece,) = source.pieces(source.find_files("train"), 1 << 20)
    assert [
        n for part in source.read_numbered("train", piece, RowCounts()) for n in part.lines
    ] == expected
