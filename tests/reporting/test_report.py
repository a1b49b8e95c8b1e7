import dataclasses
import json
import pathlib

import numpy as np
import pytest
import seqio

import tasks
from tasks import Mixture
from tests.helpers import text_task, write
from tests.mixing.test_mixture import LETTERS, three_languages

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()


def test_the_report(tool, monkeypatch):
    three_languages(tool, preprocessors=[P.tokenize, CACHE])
    tasks.register(Mixture("<b>$x$", list(LETTERS), 1, unit="tokens"))
    monkeypatch.setattr("tasks.cache.build.Build.blocks", None)
    flags = ["report", "--tasks=<b>$x$", "--sequence_length=30", "--budget=60000"]
    figures = json.loads(tool(*flags, "--json", "--html=page.html").out)["tasks"][2]
    lengths = np.array([len(line) for line in pathlib.Path("c.txt").read_bytes().split()])
    kept = np.minimum(lengths, 30).sum()
    assert (figures["name"], figures["tokens"], figures["repeated"]) == ("c", lengths.sum(), True)
    assert [figures[key] for key in ("token_share", "epochs", "trimmed_share")] == pytest.approx(
        [1 / 3, 20000 / kept, 1 - kept / lengths.sum()]
    )
    assert "repeated over 4 times" in tool(*flags).out
    page = pathlib.Path("page.html").read_text()
    assert "&lt;b&gt;$x$" in page and "<b>" not in page and "http" not in page.split("base64")[0]
    assert (
        page.count("<img")
        == tasks.report("<b>$x$", {"targets": 30}, 1e5)._repr_html_().count("<img")
        == 3
    )


def test_the_page_escapes_every_name():
    name = '"><script>'
    source = tasks.Text({name: write("a.txt", ["x"])}, feature=name)
    report = tasks.report(tasks.Task("t", source, vocabulary="bytes"), {name: 8}, split=name)
    # seqio allows no such name for a task, but the page does not count on that.
    report.tasks[0] = dataclasses.replace(report.tasks[0], name=name)
    assert "<script>" not in report.to_html()


def test_joined_documents_count_as_full_windows(tool):
    for name, lines in (("a", ["short"] * 3000), ("b", ["x" * 1000] * 99), ("c", ["tiny"])):
        text_task(name, lines, preprocessors=[P.tokenize, CACHE, tasks.preprocessors.concatenate])
    tool()
    figures = tasks.report(
        Mixture("m", ["[abc]"], 1, unit="tokens"), {"targets": 2048}, 45_000
    ).tasks
    assert [task.example_share for task in figures] == pytest.approx([1 / 3] * 3)
    assert figures[0].epochs == pytest.approx(1, rel=0.01)
