"""Runs only where transformers and PyTorch are installed, as `./run test-transformers` has them."""

import numpy as np
import pytest

import tasks
from tests import helpers
from tests.chatting import styles

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.tokenizers


def examples(source, name):
    return helpers.plain(tasks.Task("t", source, vocabulary=name).get_dataset(shuffle=False))


@pytest.mark.parametrize("style", ["smol", *styles.STYLES])
def test_ids_and_masks_are_those_of_apply_chat_template(style):
    name = styles.model(style)
    marked = styles.CHATML if style == "smol" else styles.STYLES[style][0]
    rows = styles.conversations(150, with_tools=style in ("llama", "mistral", "qwen"))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    path = styles.jsonl("c.jsonl", rows)
    ours = examples(tasks.Chat(path), name)
    assert examples(tasks.Chat(path, marked), name) == ours
    for row, example in zip(rows, ours, strict=True):
        given = {"conversation": row["messages"], "tools": row.get("tools")}
        assert example["targets"] == theirs.apply_chat_template(**given)["input_ids"]
        masked = theirs.apply_chat_template(
            **given, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert example["loss_mask"] == masked["assistant_masks"]


@pytest.mark.parametrize("style", ["smol", "llama", "mistral"])
def test_a_prompt_and_its_completion_are_one_text(style):
    name = styles.model(style)
    lines = [line for line in helpers.prose(200) if len(line) > 20]
    rows = [{"prompt": t[: n % 19], "completion": t[n % 19 :]} for n, t in enumerate(lines)]
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ours = examples(tasks.Chat(styles.jsonl("c.jsonl", rows)), name)
    for row, line, example in zip(rows, lines, ours, strict=True):
        whole = theirs(line + theirs.eos_token, return_offsets_mapping=True)
        assert example["targets"] == whole["input_ids"]
        is_trained = [end > len(row["prompt"]) for _, end in whole["offset_mapping"]]
        # A lone "▁" has the offsets of the letter after it.
        is_lone = np.array(whole.tokens()) == "▁"
        assert (np.equal(example["loss_mask"], is_trained) | is_lone).all()


def test_a_packed_document_has_the_logits_and_loss_that_it_has_alone():
    name = styles.model("smol")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    lines = helpers.prose(4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    task = helpers.text_task("t", lines, vocabulary=name)
    options = {"shuffle": False, "num_epochs": 1, "batch_size": 1}
    (batch,) = tasks.Loader(task, {"targets": 96}, tasks.CausalLM(), **options).as_torch()
    with torch.no_grad():
        packed, at, losses = model(**batch), 0, []
        for line in lines:
            ids = torch.tensor([[*tokenizer.encode(line), tokenizer.eos_token_id]])
            alone, count = model(ids, labels=ids), ids.shape[1]
            assert torch.allclose(packed.logits[:, at : at + count], alone.logits, atol=1e-3)
            losses += [alone.loss] * (count - 1)
            at += count
    assert packed.loss.item() == pytest.approx(np.mean(losses), rel=1e-4)
