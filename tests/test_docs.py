import re

import pytest

from tests import helpers, pages

ALL = [*helpers.ROOT.glob("*.md"), *sorted(helpers.ROOT.glob("docs/*.md"))]
# Those that need PyTorch are run by tests/loading/test_torch.py.
PLAIN = [
    page
    for page in ALL
    if re.search("```(python|gin)", page.read_text())
    if not page.name.startswith(("tutorial", "pytorch"))
]


@pytest.mark.parametrize("page", PLAIN, ids=lambda page: page.name)
def test_examples_run_and_print_what_the_page_shows(tool, page):
    for model in re.findall('"(openai-community/gpt2|HuggingFaceTB/[^"]*)"', page.read_text()):
        helpers.tokenizer_file(model)
    pages.write_files()
    pages.run(page, tool)


def test_links_lead_somewhere():
    for page in ALL:
        for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)
