"""Runs only where transformers and PyTorch are installed, as `./run test-transformers` has them."""

import os
import subprocess
import sys

import pytest
import seqio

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


def test_a_model_trains_on_a_loaders_batches(tool):
    helpers.text_task("t", helpers.prose(200))
    tool()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=259,
        n_positions=64,
        n_embd=16,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    converter = seqio.LMFeatureConverter(pack=False)
    options = {"use_cached": True, "shuffle": True, "num_epochs": 1, "batch_size": 16}
    losses = []
    for batch in tasks.Loader("t", {"targets": 64}, converter, **options):
        tensors = {name: torch.from_numpy(array).long() for name, array in batch.items()}
        is_scored = tensors["decoder_loss_weights"] == 1
        logits = model(tensors["decoder_input_tokens"]).logits[is_scored]
        loss = torch.nn.functional.cross_entropy(
            logits, tensors["decoder_target_tokens"][is_scored]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 1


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


def test_a_loader_in_several_dataloader_workers_is_an_error():
    data = torch.utils.data
    task = helpers.text_task("t", ["x", "y"])
    loader = tasks.Loader(task, {"targets": 4}, shuffle=False, num_epochs=1)

    class Batches(data.IterableDataset):
        def __iter__(self):
            try:
                yield from loader
            except tasks.TaskcacheError as error:  # Left to PyTorch, it ends the workers slowly.
                yield str(error)

    results = data.DataLoader(Batches(), batch_size=None, num_workers=2)
    assert ["the same batches" in result for result in results] == [True, True]
    assert len(list(data.DataLoader(Batches(), batch_size=None))) == 2
