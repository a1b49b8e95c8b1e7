"""Runs the examples of each page, in order, in a folder with the files that they name."""

import json
import re
import runpy

import pytest

from tests import helpers
from tests.helpers import prose, write

PAGES = [
    page
    for page in [helpers.ROOT / "README.md", *sorted(helpers.ROOT.glob("docs/*.md"))]
    if re.search("```(python|gin)", page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(tool, page):
    for index, language in enumerate(("en", "de", "pt-BR")):
        write(f"languages/{language}.txt", prose(1500)[index :: index + 1])
    write("questions.csv", ["question,answer", "why,because"])
    write("news.jsonl", [json.dumps({"body": {"text": line}}) for line in prose(100)])
    pages = [{"text": line, "score": n % 10 / 10} for n, line in enumerate(prose(90) * 2)]
    write("web.jsonl", list(map(json.dumps, pages)))
    write("my_filters.py", ["def is_long(example, least): return len(example['targets']) >= least"])
    step = 'def add_prefix(example, prefix): return {"targets": prefix + example["targets"]}'
    write("my_steps.py", ["import seqio", "@seqio.map_over_dataset", step])
    blocks = re.findall(r"```(python|gin)\n(.*?)```", page.read_text(), re.DOTALL)
    if statements := [code for language, code in blocks if language == "gin"]:
        assert (
            "built" in tool(f"--gin_file={write('my.gin', statements)}", "--enable_char_counts").out
        )
        helpers.forget_definitions()
    script = write("page.py", [code for language, code in blocks if language == "python"])
    if page.name == "README.md":  # In a process of its own, which ends with its loader open.
        assert "Traceback" not in helpers.python(script)[1]
    else:
        runpy.run_path(script)


def test_links_lead_somewhere():
    for page in [*helpers.ROOT.glob("*.md"), *helpers.ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
