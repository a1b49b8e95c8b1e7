"""Typed columns, and the further kinds of file, against the values that were written."""

import csv
import io
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.sources import files
from tests import helpers
from tests.helpers import prose, rows, text_task, write

TYPES = {
    "n": "int",
    "x": "float",
    "b": "bool",
    "ids": "list[int]",
    "xs": "list[float]",
    "s": "list[str]",
}
ROWS = [
    {"text": "007", "n": 2**62, "x": 0.5, "b": True, "ids": [1, 2], "xs": [0.25], "s": ["é", "b"]},
    {"text": "b", "n": -3, "x": 2, "b": False, "ids": [], "xs": [1, 2.5], "s": []},
]


def as_lines(records):
    return tasks.JsonLines, write("a.jsonl", list(map(json.dumps, records)))


def as_array(records):
    return tasks.JsonLines, write("a.json", json.dumps(records, indent=2))


def as_table(records):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(records[0]))
    writer.writeheader()
    writer.writerows(
        {k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in records
    )
    return tasks.Table, write("a.csv", file.getvalue())


def as_parquet(records):
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    return tasks.Parquet, "a.parquet"


def as_saved_dataset(records):
    table = pa.Table.from_pylist(records)
    with pa.ipc.new_stream("data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=1)
    return tasks.Parquet, "data-*.arrow"


def as_feather(records):
    pyarrow.feather.write_feather(pa.Table.from_pylist(records), "a.feather")
    return tasks.Parquet, "a.feather"


@pytest.mark.parametrize(
    "save", [as_lines, as_array, as_table, as_parquet, as_saved_dataset, as_feather]
)
def test_every_format_gives_every_type(save):
    kind, path = save(ROWS)
    expected = [{**row, "s": [text.encode() for text in row["s"]]} for row in ROWS]
    assert rows(kind(path, list(ROWS[0]), types=TYPES)) == expected


@pytest.mark.parametrize(("save", "place"), [(as_lines, "line 2"), (as_table, "line 3")])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 1.5),
        ("n", 2**63),
        ("n", "x"),
        ("n", True),
        ("x", 1e39),
        ("x", "nan"),
        ("x", ""),
        ("b", 2),
        ("ids", [2**31]),
        ("ids", [1.5]),
        ("ids", 5),
        ("ids", [None]),
        ("ids", [[1]]),
        ("s", [{}]),
    ],
)
def test_a_value_that_does_not_fit_is_a_bad_row(save, place, name, value):
    kind, path = save([ROWS[0], {**ROWS[1], name: value}, ROWS[1]])
    with pytest.raises(tasks.TaskcacheError, match=f"{place}: '{name}' must be"):
        rows(kind(path, list(ROWS[0]), types=TYPES))
    assert [
        row["n"] for row in rows(kind(path, list(ROWS[0]), types=TYPES, on_bad_row="skip"))
    ] == [2**62, -3]


def test_a_label_reaches_the_batch_and_does_not_stop_a_mixture(tool):
    kind, path = as_lines([{"text": "abcde", "label": 7, "tags": [5] * 9}])
    source = kind(
        path,
        {"targets": "text", "label": "label", "tags": "tags"},
        types={"label": "int", "tags": "list[int]"},
    )
    tasks.register(tasks.Task("t", source, vocabulary="bytes"))
    tasks.register(tasks.Mixture("m", ["t", text_task("plain", ["xyzxy"])], tasks.rates.Tokens()))
    tool()
    once = {"use_cached": True, "shuffle": False, "num_epochs": 1, "batch_size": 2}
    (batch,) = tasks.Loader("t", {"targets": 4}, **once)
    assert batch["label"].tolist() == [7, 7] and batch["targets_lengths"].tolist() == [4, 2]
    assert seqio.get_mixture_or_task("m").shares() == {"t": 0.5, "plain": 0.5}
    assert (
        len(list(tasks.Loader("m", {"targets": 4}, seqio.LMFeatureConverter(pack=False), **once)))
        == 2
    )


def test_token_ids_are_checked_and_cached_with_one_eos(tool):
    kind, path = as_lines([{"ids": [5, 6]}, {"ids": [7, 1]}, {"ids": [259]}])
    source = kind(path, {"targets": "ids"}, types={"targets": "list[int]"})
    tasks.register(task := tasks.Task("t", source, vocabulary="bytes"))
    tool(fails="a.jsonl, line 3: 'targets' has the id 259")
    seqio.TaskRegistry.reset()
    tasks.register(task := task.replace(source=source.replace(on_bad_row="skip")))
    tool()
    assert sorted(x["targets"] for x in helpers.plain(task.get_dataset(use_cached=True))) == [
        [5, 6, 1],
        [7, 1],
    ]


@given(
    st.lists(st.text('a"\\]}[{,\né', max_size=9), max_size=6),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_an_array_is_read_however_it_is_laid_out_and_cut(monkeypatch, texts, indent, block):
    monkeypatch.setattr("tasks.sources.lines.BLOCK_BYTES", block + 8)
    content = json.dumps(
        [{"text": text, "n": 12345} for text in texts], indent=indent, ensure_ascii=False
    )
    source = tasks.JsonLines(write("a.json", b"\xef\xbb\xbf" + content.encode() + b"\r\n"))
    (piece,) = source.pieces(source.find_files("train"), 5)
    parts = list(source.read_uncached("train", piece))
    assert [text.decode() for part in parts for text in part.chunk["targets"].to_pylist()] == texts
    starts = [n for n, line in enumerate(content.split("\n"), 1) if line.strip() == "{"]
    assert [n for part in parts for n in part.lines] == (
        [1] * len(texts) if indent is None else starts
    )


@pytest.mark.parametrize("end", ["", ",", ',{"text": "b', "]]", ",]", ' {"text": "b"}]'])
def test_a_broken_array_is_never_skipped(end):
    with pytest.raises(tasks.TaskcacheError, match="line 2: the file is not one JSON array"):
        rows(tasks.JsonLines(write("a.json", '[\n{"text": "a"}' + end), on_bad_row="skip"))


def long_zstd(data):
    """Without a size in its header, the frame asks for its whole window."""
    window = {files.zstd.CompressionParameter.window_log: 31}
    compressor = files.zstd.ZstdCompressor(options=window)
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(("name", "compress"), [("a.xz", lzma.compress), ("a.zst", long_zstd)])
def test_more_compressions_are_read_whole_or_not_at_all(name, compress):
    data = compress("".join(f"{line}\n" for line in prose(99)).encode())
    assert [row["targets"] for row in rows(tasks.Text(write(name, data * 2)))] == prose(99) * 2
    with pytest.raises(tasks.TaskcacheError, match="Cannot read"):
        rows(tasks.Text(write(name, data[:-20])))


@pytest.mark.parametrize("bad", [19_000, 21_000])
def test_skipping_most_of_a_file_is_an_error(tool, bad):
    """The bad rows fill whole pieces of it."""
    write("a.jsonl", ['{"other": "some words"}'] * bad + ['{"text": "some words"}'] * 20_000)
    write("b.jsonl", ["{", '{"text": "a"}', "}"])
    tasks.register(
        task := tasks.Task("t", tasks.JsonLines("*.jsonl", on_bad_row="skip"), vocabulary="bytes")
    )
    loader = tasks.Loader(task, {"targets": 99}, shuffle=True, num_epochs=1)
    if bad < 20_000:
        assert tool() and next(loader)
        return
    tool(fails="a.jsonl: 21,000 of its 41,000 rows are bad")
    with pytest.raises(tasks.TaskcacheError, match="there is no key 'text'"):
        next(loader)
