"""Runs only where transformers and PyTorch are installed, as `./run test-transformers` has them."""

import functools
import os
import subprocess
import sys

import pytest

import tasks
from tests import helpers

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "FacebookAI/xlm-roberta-base"])
def test_ids_bos_and_eos_are_those_of_transformers(name):
    helpers.tokenizer_file(name)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(name), tasks.vocabulary(name)
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for line in helpers.prose(200):
        assert ours.encode(line) == theirs.encode(line, add_special_tokens=False)


def test_the_advised_commands_build_the_same_cache_with_the_fast_library(tool, monkeypatch):
    helpers.tokenizer_file(SMOL)
    helpers.write("a b.txt", helpers.prose(300))
    gin = ["t/Task.source = @Text()", "t/Text.files = 'a b.txt'", f"t/Task.vocabulary = '{SMOL}'"]
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.path.abspath("my home"))
        err = tool(f"--gin_file={helpers.write('my tasks.gin', gin)}", "--enable_char_counts").err
    os.rename("cache", "slow")
    commands = [line for line in err.splitlines() if line.startswith("  ")]
    assert len(commands) == 3 and sys.executable in commands[2]
    done = subprocess.run(" && ".join(commands), shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "older than 1.0" not in done.stderr
    assert helpers.snapshot("cache") == helpers.snapshot("slow")


@pytest.mark.parametrize("is_made_there", [False, True])
def test_a_loader_in_several_dataloader_workers_is_an_error(is_made_there):
    data = torch.utils.data
    task = helpers.text_task("t", ["x", "y"])
    make = functools.partial(tasks.Loader, task, {"targets": 4}, shuffle=False, num_epochs=1)
    loader = make()

    class Batches(data.IterableDataset):
        def __iter__(self):
            try:
                yield from make() if is_made_there else loader
            except tasks.TaskcacheError as error:  # Left to PyTorch, it ends the workers slowly.
                yield str(error)

    results = data.DataLoader(Batches(), batch_size=None, num_workers=2)
    assert ["the same batches" in result for result in results] == [True, True]
    assert len(list(data.DataLoader(Batches(), batch_size=None))) == 2
