import bz2
import collections
import csv
import functools
import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.bridge.descriptions import describe
from tasks.sources import lines
from tests import helpers, servers
from tests.helpers import prose, rows, write

QA = {"inputs": "question", "targets": "short answer"}
CLEAN = [{"inputs": "007", "targets": "NA"}, {"inputs": 'a, "b"\nc', "targets": "1e5"}]


@given(
    st.text(st.sampled_from("ab é\u2028\x0c\r\n"), max_size=40), st.integers(1, 9), st.booleans()
)
def test_pieces_of_any_size_hold_each_line_once(text, size, bom):
    source = tasks.Text(write("a.txt", b"\xef\xbb\xbf" * bom + text.encode()))
    inner = text.encode().strip()
    if b"\r" in inner and b"\n" not in inner and "\n" in text:
        with pytest.raises(tasks.TaskcacheError, match="either one line that holds a CR"):
            rows(source)
        return
    ended = text.split("\n" if "\n" in text else "\r")
    expected = [line.rstrip("\r").encode() for line in ended if line.encode().strip()]
    assert [row["targets"].encode() for row in rows(source)] == expected
    pieces = source.pieces(source.find_files("train"), size + 3)
    assert [
        t for p in pieces for chunk in source.read("train", p) for t in chunk.column(0).to_pylist()
    ] == expected


@given(
    st.lists(st.sampled_from([b"ab", b"c", b""]), max_size=9),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.integers(4, 9),
)
def test_a_bad_line_is_numbered_wherever_the_file_is_cut(before, end, size):
    source = tasks.Text(write("a.txt", end.join([*before, b"x\xff", b"more"])))
    with pytest.raises(tasks.TaskcacheError, match=f"a.txt, line {len(before) + 1}: .*utf-8"):
        [
            list(source.read("train", piece))
            for piece in source.pieces(source.find_files("train"), size)
        ]


def test_a_crlf_that_two_reads_share_counts_as_one_line_end(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4)
    monkeypatch.setattr(lines, "MAX_EXAMPLE_BYTES", 8)  # The kind of line end is told by then.
    source = tasks.Text(write("a.txt", b"a\rb\rc\rd\re\rf\r\ng\rh\rx\xff\r"))
    with pytest.raises(tasks.TaskcacheError, match="line 9"):
        for piece in source.pieces(source.find_files("train"), 4):
            list(source.read("train", piece))


def test_compression_encodings_and_whole_files():
    data = "é\r\ntwo\n\n".encode()
    packed = {
        "a.gz": gzip.compress(data[:1]) + gzip.compress(data[1:]),
        "a.zst": pa.compress(data, "zstd", asbytes=True),
        "a.bz2": bz2.compress(data),
    }
    sources = [tasks.Text(write(name, content)) for name, content in packed.items()]
    sources += [
        tasks.Text(write(name, data.decode().encode(name)), encoding=name)
        for name in ("utf-16", "cp1252")
    ]
    assert all(rows(source) == [{"targets": "é"}, {"targets": "two"}] for source in sources)
    assert rows(tasks.Text("a.gz", "doc", whole_files=True)) == [{"doc": "é\ntwo"}]
    with pytest.raises(tasks.TaskcacheError, match="utf-16"):
        rows(tasks.Text("utf-16", on_bad_row="skip"))
    with pytest.raises(tasks.TaskcacheError, match="Cannot read 'cut.gz'"):
        rows(tasks.Text(write("cut.gz", gzip.compress(data)[:-9])))


def test_overlapping_globs_and_hidden_files():
    write("d/a.txt", ["a"])
    write("d/._a.txt", ["junk"])
    assert rows(tasks.Text(["d/*", "./d/a.txt"])) == [{"targets": "a"}]


@pytest.mark.parametrize(
    "source",
    [
        lambda big: tasks.Text(write("a.txt", b"ok\n" + big)),
        lambda big: tasks.Text(write("a.gz", gzip.compress(big, 1))),
        lambda big: tasks.Text(write("a.txt", big.replace(b"xxxx", b"xxx\n")), whole_files=True),
        lambda big: tasks.Table(
            write("a.csv", b'text,id\n"' + big.replace(b"x" * 64, b"x" * 63 + b"\n"))
        ),
        lambda big: (
            pq.write_table(pa.table({"text": [big]}), "a.parquet"),
            tasks.Parquet("a.parquet"),
        )[1],
    ],
)
def test_an_example_over_the_limit_is_refused(source, monkeypatch):
    monkeypatch.setattr(lines, "MAX_EXAMPLE_BYTES", 2 << 20)
    with pytest.raises(tasks.TaskcacheError, match="limit of 2 MiB"):
        rows(source(b"x" * (5 << 20)))


def test_a_parquet_cell_over_the_limit_is_refused_among_small_ones(monkeypatch):
    monkeypatch.setattr(lines, "MAX_EXAMPLE_BYTES", 2 << 20)
    pq.write_table(pa.table({"text": ["a", "b", "x" * (3 << 20)]}), "a.parquet")
    with pytest.raises(tasks.TaskcacheError, match="limit of 2 MiB"):
        rows(tasks.Parquet("a.parquet"))


def test_a_line_of_16_gigabytes_is_refused_under_a_memory_cap():
    write("a.txt.gz", gzip.compress(b"x" * (16 << 20)) * 1024)
    write(
        "a.gin",
        ["t/Task.source = @Text()", "t/Text.files = 'a.txt.gz'", "t/Task.vocabulary = 'bytes'"],
    )
    cap = "import resource, runpy; resource.setrlimit(resource.RLIMIT_DATA, (6 << 30,) * 2)"
    _, err = helpers.python(
        "-c",
        f"{cap}; runpy.run_module('cache_tool', {{}}, '__main__')",
        "--gin_file=a.gin",
        status=1,
    )
    assert "a.txt.gz, line 1: an example is larger than the limit of 64 MiB" in err
    assert "Traceback" not in err


@pytest.mark.parametrize(
    "content",
    [
        'question,short answer\n007,NA\n"a, ""b""\nc",1e5\n',
        '\ufeffquestion,short answer\r\n007,NA\r\n\r\n,\r\n"a, ""b""\r\nc",1e5',
        'Survey, 2026\r\rid;Short_Answer ; QUESTION\r1;NA;007\r2;1e5;"a, ""b""\rc"\r',
        'question\tshort answer\t\n007\tNA\t\n"a, ""b""\nc"\t1e5\n',
        'question, short answer\n007, NA\nquestion, short answer\n"a, ""b""\nc", 1e5\n',
    ],
)
def test_tables_as_people_save_them(content):
    assert rows(tasks.Table(write("a.csv", content), QA)) == CLEAN


@given(
    st.lists(
        st.tuples(
            *[
                st.text(st.sampled_from('a ,;"\né'), max_size=6)
                .map("x{}".format)
                .map(lambda t: t[::-1])
            ]
            * 2
        ),
        min_size=1,
    ),
    st.sampled_from(",;"),
    st.integers(30, 60),
)
def test_what_the_csv_module_writes_is_read_back_in_blocks_of_any_size(records, delimiter, block):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([QA.values(), *records])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block)
        assert [
            tuple(row.values()) for row in rows(tasks.Table(write("a.csv", file.getvalue()), QA))
        ] == records


@pytest.mark.parametrize(
    "cells",
    [
        ['"open', "b", "c", 'shut"'],
        ['"open', "b", "c", "d"],
        ["a", '"open', 'shut"', "d"],
        ['"Hello"', '5" nail', '"A" or B', "d"],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(cells):
    path = write("a.tsv", ["question\tshort answer", "\t".join(cells[:2]), "\t".join(cells[2:])])
    if (
        cells[1] == '"open'
    ):  # As CSV this would be one row of three cells, which two columns rule out.
        with pytest.raises(tasks.TaskcacheError, match="line 2"):
            rows(tasks.Table(path, QA))
        assert [
            cell for row in rows(tasks.Table(path, QA, quoted=False)) for cell in row.values()
        ] == cells
    else:
        assert [cell for row in rows(tasks.Table(path, QA)) for cell in row.values()] == cells


def test_stray_quotes_in_a_quoted_tsv_swallow_no_row():
    path = write("a.tsv", ['"question"\t"short answer"', 'a\t"open', 'b\tshut"'])
    with pytest.raises(tasks.TaskcacheError, match="line 2: a quote opens a cell"):
        rows(tasks.Table(path, QA))


def test_format_strings_and_tables_without_a_header():
    source = tasks.Table(
        write("a.tsv", ["why, then\tbecause"]),
        {"inputs": "q: {q} {{c}}: {c}", "targets": "c"},
        names=["q", "c"],
    )
    assert rows(source) == [{"inputs": "q: why, then {c}: because", "targets": "because"}]
    assert rows(tasks.Table(write("one.csv", ["text", "a, b", '"c, d"']))) == [
        {"targets": "a, b"},
        {"targets": "c, d"},
    ]


@pytest.mark.parametrize("odd_line", [[], [' {"id": 1.50, "a": {"b": ["late"]}, "ok": true}']])
def test_json_lines_and_parquet_reach_inside(odd_line):
    records = [
        {"id": 7, "a": {"b": ["x\u2028y", "z"]}, "ok": False},
        {"ok": True, "a": {"b": ["é"]}, "id": 8},
    ]
    columns = {"inputs": "{id} {ok}", "targets": "a.b.0"}
    expected = [{"inputs": "7 false", "targets": "x\u2028y"}, {"inputs": "8 true", "targets": "é"}]
    path = write(
        "a.jsonl", [*(json.dumps(record, ensure_ascii=False) for record in records), "", *odd_line]
    )
    assert rows(tasks.JsonLines(path, columns)) == expected + [
        {"inputs": "1.50 true", "targets": "late"}
    ] * len(odd_line)
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    assert rows(tasks.Parquet("a.parquet", columns)) == expected


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", b"short", "has 1 cell"),
        ("a.csv", b"a,b,c", "has 3 cells"),
        ("a.csv", b'"open,1', "does not close"),
        ("a.csv", b"\xe9,1", "not valid utf-8"),
        ("a.jsonl", b'{"text": null}', "'text' is null"),
        ("a.jsonl", b'{"Text": "x"}', "no key 'text'"),
        ("a.jsonl", b'{"text": "x"', "not one JSON value"),
        ("a.jsonl", b'{"text": "x"}{"text": "y"}', "not one JSON value"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"text": ["x"]}', "not text"),
        ("a.jsonl", b"null", "not a JSON object"),
    ],
)
def test_a_bad_row_stops_the_build_or_is_counted(tool, name, bad, cause):
    is_table = name == "a.csv"
    good = b"good,1" if is_table else b'{"text": "good"}'
    write(name, b"\n".join([b"text,id" if is_table else b"", good, bad, good]))
    for mode in ("error", "skip"):
        tasks.register(
            tasks.Task(
                mode,
                (tasks.Table if is_table else tasks.JsonLines)(name, on_bad_row=mode),
                vocabulary="bytes",
            )
        )
    assert cause in tool("--tasks=error", fails=f"{name}, line 3").err
    assert f"skipped 1 bad row in {name}" in tool("--tasks=skip").err
    assert helpers.stats("skip")["targets_tokens"] == 8


def test_missing_columns_and_nulls():
    with pytest.raises(tasks.TaskcacheError, match="no column 'text'.*Did you mean 'texts'"):
        rows(tasks.Table(write("a.csv", ["id,texts", "1,x"]), on_bad_row="skip"))
    pq.write_table(pa.table({"text": ["a", "b", None]}), "a.parquet", row_group_size=2)
    with pytest.raises(tasks.TaskcacheError, match="a.parquet, row 3: 'text' is null"):
        rows(tasks.Parquet("a.parquet"))
    assert len(rows(tasks.Parquet("a.parquet", on_bad_row="skip"))) == 2


def test_a_holdout_is_stable_and_keeps_copies_together():
    def splits(content):
        source = tasks.Text(write("a.txt", content), holdout={"validation": 0.1, "test": 0.2})
        return {split: {row["targets"] for row in rows(source, split)} for split in source.splits}

    first, grown = splits(prose(2000)), splits(prose(3000)[::-1] * 2)
    assert [round(len(first[split]) / 2000, 1) for split in ("train", "validation", "test")] == [
        0.7,
        0.1,
        0.2,
    ]
    assert sum(map(len, grown.values())) == len(prose(3000))
    assert all(first[split] <= grown[split] for split in first)
    assert sorted(splits([str(n) for n in range(12)])["test"]) == ["5", "6", "9"]


def test_a_holdout_goes_by_the_text_and_not_by_its_id():
    records = [json.dumps({"text": f"text {n % 200}", "id": n, "site": n % 7}) for n in range(1000)]
    write("a.jsonl", records)

    def values(feature, **options):
        columns = {"targets": "text", "id": "id", "site": "site"}
        source = tasks.JsonLines("a.jsonl", columns, holdout={"validation": 0.3}, **options)
        return [{row[feature] for row in rows(source, split)} for split in ("train", "validation")]

    for train, validation in (values("targets"), values("site", holdout_key="site")):
        assert train and validation and not train & validation
    with pytest.raises(tasks.TaskcacheError, match="Did you mean 'site'"):
        values("site", holdout_key=["sites"])


@pytest.mark.parametrize(
    "validation", ["sp/val.jsonl", "./sp/v*.jsonl", "link/val.jsonl", "file://sp/val.jsonl"]
)
def test_a_wildcard_that_trains_on_another_splits_file_is_an_error(tool, validation):
    for name in ("a", "val"):
        write(f"sp/{name}.jsonl", ['{"text": "x"}'])
    os.symlink("sp", "link")
    source = tasks.JsonLines({"train": "sp/*.jsonl", "validation": validation})
    task = tasks.Task("t", source, vocabulary="bytes")
    tasks.register(task, tasks.TaskPerFile("each", source, vocabulary="bytes"))
    for name in ("t", "each_a"):
        tool(f"--tasks={name}", fails="val.jsonl is in the split 'validation'")
    with pytest.raises(tasks.TaskcacheError, match="trained on it"):
        task.get_dataset()
    assert len(rows(source.replace(files={"train": "sp/a*", "validation": validation}))) == 1


def test_a_table_that_starts_with_a_blank_line_and_a_long_row():
    long = "x" * (2 << 20)
    source = tasks.Table(write("a.csv", ["", f"1,{long}", "2,y"]), names=["id", "text"])
    assert [row["targets"] for row in rows(source)] == [long, "y"]
    with pytest.raises(tasks.TaskcacheError, match="line 3: the row has 1 cell"):
        rows(source.replace(files=write("b.csv", ["", f"1,{long}", "short"])))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_a_lone_cr_is_text_where_lines_end_with_lf(end):
    expected = ["one\r half", "two"]
    sources = [
        tasks.Text(write("a.txt", end.join(expected))),
        tasks.Table(write("a.csv", end.join(["id,text", "1,one\r half", "2,two"]))),
        tasks.Table(write("b.csv", end.join(['1,"one\r half"', "2,two"])), names=["id", "text"]),
        tasks.Table(write("a.tsv", end.join(["text\tid", "one\r half\t1", "two\t2"]))),
        tasks.JsonLines(
            write("a.jsonl", end.join(['{"text":\r"one\\r half"}', '{"text": "two"}']))
        ),
    ]
    for source in sources:
        assert [row["targets"] for row in rows(source)] == expected


def test_a_table_whose_rows_end_with_cr_may_hold_lf_in_a_cell():
    source = tasks.Table(write("a.csv", 'id,text\r1,"a\nb"\r2,c\r'))
    assert [row["targets"] for row in rows(source)] == ["a\nb", "c"]


@pytest.mark.parametrize("last", ["\n", "\r\n"])
def test_a_file_of_cr_lines_with_a_last_lf_loses_nothing(last):
    path = write("a.csv", f"text,id\ra,1\rb,2{last}")
    assert rows(tasks.Table(path)) == [{"targets": "a"}, {"targets": "b"}]
    assert rows(tasks.Text(path, whole_files=True)) == [{"targets": "text,id\na,1\nb,2"}]
    with pytest.raises(tasks.TaskcacheError, match="change each CR to LF"):
        rows(tasks.Text(path))


def test_a_holdout_by_what_may_be_a_label_needs_a_key(tool):
    write("a.csv", ["text,label", *(f"text {n},{n % 3}" for n in range(90))])
    source = tasks.Table("a.csv", {"sentence": "text", "targets": "label"}, holdout={"test": 0.3})
    rekey = functools.partial(
        seqio.preprocessors.rekey, key_map={"inputs": "sentence", "targets": "targets"}
    )
    steps = [rekey, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
    task = tasks.Task("t", source, preprocessors=steps, vocabulary="bytes")
    tasks.register(task)
    tool(fails="whole classes would be held out")
    with pytest.raises(tasks.TaskcacheError, match="holdout_key="):
        task.get_dataset()
    tool("--gin_bindings=t/Table.holdout_key = 'sentence'")
    assert set(helpers.texts(task.get_dataset(None, "test", use_cached=True))) == {"0", "1", "2"}
    assert (
        "holdout_key has changed"
        in tool("--gin_bindings=t/Table.holdout_key = ['sentence', 'targets']").err
    )


@pytest.fixture
def bucket(monkeypatch):
    with servers.bucket("s3", monkeypatch) as made:
        made.filesystem.mkdir("corpus")
        yield made.filesystem


def test_every_format_from_s3_and_gin_divides_among_hosts(tool, bucket):
    content = [f"{copy} {line}" for copy in range(3) for line in prose(3000)]
    table, parquet = io.StringIO(), io.BytesIO()
    csv.writer(table).writerows([("id", "text"), *enumerate(content)])
    pq.write_table(pa.table({"text": content}), parquet, row_group_size=500, compression=None)
    files = {
        "Text": ("a.txt", "\n".join(content).encode()),
        "Table": ("a.csv.gz", gzip.compress(table.getvalue().encode())),
        "JsonLines": (
            "a.jsonl",
            "\n".join(json.dumps({"text": line}) for line in content).encode(),
        ),
        "Parquet": ("a.parquet", parquet.getvalue()),
    }
    statements = ["Task.vocabulary = 'bytes'"]
    for kind, (name, data) in files.items():
        bucket.pipe(f"corpus/{kind}/{name}", data)
        statements += [
            f"t{kind}/Task.source = @{kind}()",
            f"t{kind}/{kind}.files = 's3://corpus/{kind}/*'",
        ]
    tool(f"--gin_file={write('a.gin', statements)}")
    for kind in files:
        for use_cached in (False, True):
            seen = []
            for host in range(2):
                request = tasks.reading.request.Request(
                    use_cached=use_cached, shard_info=seqio.ShardInfo(host, 2)
                )
                stream = tasks.reading.pipeline.Pipeline(
                    describe(seqio.TaskRegistry.get("t" + kind)), request
                ).stream(host, tasks.reading.sizes.DEFAULT)
                seen += [
                    t.decode()
                    for chunk in iter(stream.read, None)
                    for t in chunk["targets_pretokenized"].to_pylist()
                ]
            assert collections.Counter(seen) == collections.Counter(content)
    bucket.pipe("corpus/Text/a.txt", files["Text"][1].swapcase())
    assert "a.txt has changed" in tool("--gin_file=a.gin").err


@given(st.text("aé \t\n\x0b\x0c\x1c\x85\u2003\0", max_size=40))
def test_text_keeps_the_lines_that_are_not_blank_in_a_chunk_of_the_plain_size(content):
    data = b"start\n" + content.encode()
    source = tasks.Text(write("a.txt", data))
    (piece,) = source.pieces(source.find_files("train"), 1 << 20)
    found = [chunk.column(0) for chunk in source.read("train", piece)]
    assert pa.chunked_array(found).to_pylist() == [
        line for line in data.split(b"\n") if line.strip()
    ]
    # Saved positions depend on the size.
    assert [column.nbytes for column in found] == [
        pa.array(c.to_pylist(), c.type).nbytes for c in found
    ]
