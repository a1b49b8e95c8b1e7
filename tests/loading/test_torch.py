"""Runs only where transformers and PyTorch are installed, as `./run test-transformers` has them."""

import io
import json
import pathlib
import re

import pytest
import seqio

import tasks
from tests import helpers, pages
from tests.chatting import styles

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.tokenizers

DOCS = helpers.ROOT / "docs"


def loader(task, **options):
    options = {"shuffle": True, "num_epochs": 1, "global_batch_size": 4, **options}
    return tasks.Loader(task, {"targets": 64}, tasks.CausalLM(), **options)


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def test_it_gives_the_loaders_batches_and_resumes():
    task = helpers.text_task("t", helpers.prose(60))
    expected, dataset = ids(loader(task)), loader(task).as_torch()
    assert ids(torch.utils.data.DataLoader(dataset, batch_size=None)) == expected
    assert ids(next(iter(dataset)) for _ in range(3)) == expected[:3]
    torch.save(dataset.state_dict(), file := io.BytesIO())
    rows = loader(task).as_torch(rows=True)
    rows.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert ids(torch.utils.data.DataLoader(rows, batch_size=4)) == expected[3:]
    next(iter(rows))
    with pytest.raises(tasks.TaskcacheError, match="last row of a batch"):
        rows.state_dict()


def test_what_would_repeat_or_lose_batches_is_refused():
    import accelerate.data_loader

    task = helpers.text_task("t", helpers.prose(60))
    with pytest.raises(tasks.TaskcacheError, match="num_workers=0"):
        list(torch.utils.data.DataLoader(loader(task).as_torch(), None, num_workers=1))
    rows = loader(task, shard_info=seqio.ShardInfo(0, 2)).as_torch(rows=True)
    accelerate.Accelerator(cpu=True)
    for dispatches in (True, False):
        prepared = accelerate.data_loader.prepare_data_loader(
            torch.utils.data.DataLoader(rows, batch_size=2),
            num_processes=2,
            put_on_device=True,
            dispatch_batches=dispatches,
        )
        with pytest.raises(tasks.TaskcacheError, match="Leave out shard_info"):
            list(prepared)


def test_trainers_padding_collator_is_refused(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "examples")
    trainer = transformers.Trainer(
        __import__("tiny_model").tiny_model("bytes"),
        transformers.TrainingArguments("trained", max_steps=1, use_cpu=True, report_to=[]),
        train_dataset=loader(helpers.text_task("t", ["a"])).as_torch(rows=True),
        processing_class=transformers.AutoTokenizer.from_pretrained(styles.model("smol")),
    )
    with pytest.raises(tasks.TaskcacheError, match="would add an attention mask"):
        trainer.train()


def test_the_page_on_pytorch_runs(tool):
    pages.write_files()
    assert pages.run(DOCS / "pytorch.md", tool)


def test_the_pretraining_tutorial_resumes_on_other_process_counts_and_validates(tool, monkeypatch):
    printed = pages.run(DOCS / "tutorial_pretraining.md", tool)

    monkeypatch.syspath_prepend(helpers.ROOT / "examples")
    model = __import__("tiny_model").tiny_model("bytes")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    options = {"use_cached": True, "shuffle": True, "num_epochs": None, "global_batch_size": 12}
    unbroken = tasks.Loader("pretrain", {"targets": 128}, tasks.CausalLM(), **options).as_torch()
    for _, batch in zip(range(10), unbroken, strict=False):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    resumed = list(map(float, re.findall(r"step \d+: loss (\S+)", printed)))
    assert resumed == pytest.approx(losses, abs=1e-3)

    for name in ("web", "code"):
        dataset = seqio.TaskRegistry.get(name).get_dataset({"targets": 128}, "validation", True)
        pieces = [torch.tensor([each["targets"]]) for each in helpers.plain(dataset)]
        pieces = [each for each in pieces if each.shape[1] > 1]
        count = sum(each.shape[1] - 1 for each in pieces)
        total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in pieces)
        loss = re.search(rf"{name}: loss (\S+) on {count} tokens", printed)[1]
        assert float(loss) == pytest.approx(total / count, abs=1e-3)


def test_the_chat_tutorial_trains_on_each_conversation_once(tool):
    name = styles.model("smol")
    pages.run(DOCS / "tutorial_chat.md", tool)
    lines = [
        line for rank in "01" for line in pathlib.Path("labels" + rank).read_text().splitlines()
    ]
    assert "[]" in lines  # One process has an empty batch.
    labels = [label for line in lines for label in json.loads(line)]
    answers = transformers.AutoTokenizer.from_pretrained(name).decode(labels).split("<|im_end|>")
    assert sorted(answers[:-1]) == sorted(f"It is {2 * n}." for n in range(26))
