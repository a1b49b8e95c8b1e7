"""Sources on a web server that the tests start."""

import gzip
import io
import os
import pathlib
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqio

import tasks
from tasks.core import remote
from tests import helpers, servers
from tests.helpers import cached_texts, prose, write

LINES = [f"{copy} {line}" for copy in range(3) for line in prose(3000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture
def site(project, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    parquet = io.BytesIO()
    pq.write_table(pa.table({"text": LINES}), parquet, row_group_size=900, compression=None)
    write("site/a.parquet", parquet.getvalue())
    write("site/a.txt", TEXT)
    write("site/a.gz", gzip.compress(TEXT))
    with zipfile.ZipFile("site/a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(2):
            archive.writestr(f"{number}.txt", "\n".join(LINES[number::2]))
            write(f"site/parts/{number}.txt", LINES[number::2])
    with servers.website(project / "site") as served:
        yield served


def registered(source):
    task = tasks.Task("t", source, vocabulary="bytes")
    tasks.register(task)
    return task


@pytest.mark.parametrize(
    ("glob", "server"),
    [
        ("{}/a.txt", {}),
        ("{}/a.gz?download=true", {}),
        ("{}/parts/*.txt", {}),
        ("{}/a.parquet", {}),
        ("zip://*.txt::site/a.zip", {}),
        ("zip://*.txt::{}/a.zip", {}),
        ("{}/a.txt", {"has_ranges": False}),
        ("{}/a.parquet", {"has_ranges": False}),
        ("{}/a.txt", {"has_ranges": False, "tells_sizes": False}),
        ("{}/a.txt", {"fails": lambda method, number: number % 5 == 2}),
        ("{}/parts/*.txt", {"fails": lambda method, number: number in (1, 4, 5, 14)}),
    ],
)
def test_each_kind_of_url_is_cached_and_readers_download_nothing(tool, site, glob, server):
    vars(site).update(server)
    kind = tasks.Parquet if "parquet" in glob else tasks.Text
    task = registered(kind(glob.format(site.url)))
    tool("--workers=1")
    vars(site).update(downloaded=0, fails=lambda *_: False)
    assert sorted(cached_texts(task)) == sorted(LINES)
    assert "up to date" in tool().out
    assert site.downloaded < 10_000 or not site.tells_sizes


def test_a_reader_sees_a_new_version_and_reads_on_without_the_server(tool, site):
    task = registered(tasks.Text(f"{site.url}/a.txt"))
    tool()
    write("site/a.txt", TEXT.upper())
    os.utime("site/a.txt", (0, 0))
    with pytest.raises(tasks.TaskcacheError, match="a.txt has changed"):
        cached_texts(task)
    site.fails = lambda *_: True
    assert sorted(cached_texts(task)) == sorted(LINES)
    tool("--overwrite", fails="503")


def test_a_host_without_credentials_reads_its_cache(tool, monkeypatch):
    with servers.bucket("s3", monkeypatch) as bucket:
        bucket.filesystem.pipe_file(f"{bucket.url}/a.txt", b"text")
        task = registered(tasks.Text(f"{bucket.url}/*.txt"))
        tool()
        for name in ("key", "secret"):
            del bucket.settings[name]
        assert cached_texts(task) == ["text"]


def test_a_compressed_file_takes_few_requests(site):
    noise = random.Random(0).randbytes(1 << 20).hex("\n", 50).encode()
    write("site/b.gz", gzip.compress(noise, 1))
    assert len(helpers.rows(tasks.Text(f"{site.url}/b.gz"))) == noise.count(b"\n") + 1
    assert site.requests <= 5


def test_a_signature_is_never_written_or_shown_and_may_be_renewed(tool, site):
    def signed(signature, name="a.txt"):
        helpers.forget_definitions()
        url = site.url.replace("//", f"//me:{signature}@")
        return registered(tasks.JsonLines(f"{url}/{name}?X-Amz-Signature={signature}"))

    write("site/a.jsonl", '{"text": "x"}')
    signed("SECRET")
    assert "SECRET" not in tool(fails="a.txt, line").err
    signed("SECRET", "a.jsonl")
    tool()
    files = (path for path in pathlib.Path("cache").rglob("*") if path.is_file())
    assert not any(b"SECRET" in path.read_bytes() for path in files)
    site.fails = lambda *_: True
    assert cached_texts(signed("RENEWED", "a.jsonl")) == ["x"]


def test_another_url_of_the_same_name_and_size_is_stale_until_the_tool_has_looked(tool, site):
    def at(folder, text):
        helpers.forget_definitions()
        return registered(tasks.Text(f"{site.url}/{write(f'site/{folder}/a', text)[5:]}"))

    at("one", "old")
    tool()
    for folder, text, status in (("copy", "old", "up to date"), ("two", "new", "built")):
        task = at(folder, text)
        with pytest.raises(tasks.TaskcacheError, match="stale"):
            cached_texts(task)
        assert status in tool().out
        assert cached_texts(task) == [text]


def test_a_suggested_command_holds_no_secret(site):
    url = site.url.replace("//", "//me:hidden@")
    tasks.load(gin_bindings=["t/Task.source = @Text()", f"t/Text.files = '{url}/a?token=hidden'"])
    with pytest.raises(tasks.TaskcacheError, match="Cache it") as caught:
        seqio.TaskRegistry.get("t").assert_cached()
    assert "hidden" not in str(caught.value)
