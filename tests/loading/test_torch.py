"""Runs only where transformers and PyTorch are installed, as `./run test-transformers` has them."""

import io
import json
import pathlib
import re

import pytest
import seqio

import tasks
from tests import helpers
from tests.chatting import styles

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.tokenizers

EXAMPLES = helpers.ROOT / "examples"
PARTS = {"a": helpers.prose(400)[:200], "b": [line.upper() for line in helpers.prose(400)[200:]]}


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


# Its workers are forked, since importing the libraries in each would take minutes in all.
LAUNCHER = """
import json, os, socket, sys, torch.distributed.run, transformers, tasks
transformers.LlamaForCausalLM
compute_loss = transformers.Trainer.compute_loss

def noting_labels(self, model, inputs, *args, **kwargs):
    with open("seen" + os.environ["RANK"], "a") as file:
        print(json.dumps(inputs["labels"][inputs["labels"] >= 0].tolist()), file=file)
    loss = compute_loss(self, model, inputs, *args, **kwargs)
    assert loss.isfinite() and not self.model.config.use_cache
    return loss

transformers.Trainer.compute_loss = noting_labels
sys.stdout.reconfigure(line_buffering=True)
sys.path.append(sys.argv[1])
for processes, script, *arguments in [command.split() for command in sys.argv[2:]]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    launch = [f"--nproc-per-node={processes}", "--start-method=fork", "--run-path", *address]
    torch.distributed.run.main([*launch, f"{sys.path[-1]}/{script}", "--gin_file=my.gin", *arguments])
"""


def torchrun(*commands):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return helpers.python("-c", LAUNCHER, str(EXAMPLES), *commands, env=environment)[0]


def test_the_examples_resume_on_other_process_counts_and_validate_by_task(tool, monkeypatch):
    statements = ["Task.vocabulary = 'bytes'", "mix/Mixture.tasks = [('a', 2), ('b', 1)]"]
    for name, lines in PARTS.items():
        files = {"train": f"{name}.txt", "validation": f"{name}.valid"}
        helpers.write(files["train"], lines[5:])
        helpers.write(files["validation"], lines[:5])
        statements += [f"{name}/Task.source = @Text()", f"{name}/Text.files = {files}"]
    tool(f"--gin_file={helpers.write('my.gin', statements)}")
    printed = torchrun(
        "2 pretrain.py --data=mix --steps=4",
        "1 pretrain.py --data=mix --steps=7",
        "3 pretrain.py --data=mix --steps=10",
        "2 validate.py --data=mix",
    )

    monkeypatch.syspath_prepend(EXAMPLES)
    model = __import__("tiny_model").tiny_model("bytes")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    options = {"use_cached": True, "shuffle": True, "num_epochs": None, "global_batch_size": 12}
    unbroken = tasks.Loader("mix", {"targets": 128}, tasks.CausalLM(), **options).as_torch()
    for _, batch in zip(range(10), unbroken, strict=False):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert list(map(float, re.findall(r"step \d+: loss (\S+)", printed))) == pytest.approx(
        losses, abs=1e-3
    )

    # The ten lines fill fewer than 6 rows, so the second process's batch is empty.
    for name, lines in PARTS.items():
        documents = [torch.tensor([[*helpers.BYTES.encode(line), 1]]) for line in lines[:5]]
        count = sum(each.shape[1] - 1 for each in documents)
        total = sum(model(d, labels=d).loss.item() * (d.shape[1] - 1) for d in documents)
        loss = re.search(rf"{name}: loss (\S+) on {count} tokens", printed)[1]
        assert float(loss) == pytest.approx(total / count, abs=1e-3)


def test_the_trainer_example_sees_each_conversation_once(tool):
    name = styles.model("smol")
    styles.jsonl("c.jsonl", [styles.chat("Count", f"It is {n}") for n in range(26)])
    statements = [
        "c/Task.source = @Chat()",
        "Chat.files = 'c.jsonl'",
        f"Task.vocabulary = {name!r}",
    ]
    tool(f"--gin_file={helpers.write('my.gin', statements)}")
    torchrun(f"2 finetune.py --data=c --vocabulary={name}")
    lines = [line for rank in "01" for line in pathlib.Path("seen" + rank).read_text().splitlines()]
    labels = [label for line in lines for label in json.loads(line)]
    answers = transformers.AutoTokenizer.from_pretrained(name).decode(labels).split("<|im_end|>")
    assert sorted(answers[:-1]) == sorted(f"It is {n}" for n in range(26))
