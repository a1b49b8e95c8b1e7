"""From 100,000 conversations to packed batches with masks, imports apart, against TRL."""

import pathlib
import shutil

from benchmarks import harness, inputs

LENGTH, ROWS = 2048, 32
# SmolLM2's template, with the marks that TRL needs for a mask.
_MARKED = (
    "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\\n' }}{% endif %}{{ '<|im_start|>' + m['role'] + '\\n' }}"
    "{% if m['role'] == 'assistant' %}{% generation %}{{ m['content'] + '<|im_end|>' }}"
    "{% endgeneration %}{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
)


def ours(path: str):
    """The result is the labels, and the share of places that hold a token."""
    import cache_tool

    cache_tool.startup.take_over_process()
    import seqio

    import tasks

    statements = ["chat/Task.source = @Chat()", f"chat/Chat.files = {path!r}"]
    statements += [f"chat/Task.vocabulary = {inputs.SMOL!r}", "chat/Task.keep_text = False"]
    pathlib.Path("chat.gin").write_text("\n".join(statements))
    shutil.rmtree("chat_cache", ignore_errors=True)

    def work():
        assert cache_tool.main(["--gin_file=chat.gin", "--output_cache_dir=chat_cache"]) == 0
        seqio.set_global_cache_dirs(["chat_cache"])
        options = {"use_cached": True, "shuffle": True, "num_epochs": 1, "batch_size": ROWS}
        loader = tasks.Loader("chat", {"targets": LENGTH}, tasks.CausalLM(), **options)
        labels = [int((batch["labels"] != -100).sum()) for batch in loader]
        return sum(labels), loader.counts()["chat"]["tokens"] / (len(labels) * ROWS * LENGTH)

    return harness.timed(work, 1)


def with_trl(path: str):
    """`SFTTrainer`'s preparation on all cores. Collating its batches is left out."""
    import datasets
    import pyarrow.compute as pc
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.SMOL)
    tokenizer.chat_template = _MARKED
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    settings = trl.SFTConfig(
        "trl_output",
        max_length=LENGTH,
        packing=True,
        assistant_only_loss=True,
        dataset_num_proc=harness.CORES,
        use_cpu=True,
        report_to=[],
    )
    shutil.rmtree("trl_cache", ignore_errors=True)

    def work():
        rows = datasets.Dataset.from_json(path, cache_dir="trl_cache")
        return trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)

    seconds, trainer = harness.timed(work, 1)
    labels = pc.list_flatten(trainer.train_dataset.data["labels"])
    return seconds, [pc.sum(pc.not_equal(labels, -100)).as_py(), None]


def _as_many_labels(ours: list[float], theirs: list[float]) -> bool:
    """Of the few long conversations we drop whole turns, and TRL cuts within one."""
    return 0.995 < ours[0] / theirs[0] <= 1


def run() -> None:
    path = inputs.CHATS
    theirs = harness.call(with_trl, path, python=harness.environment("trl", *inputs.TRL))
    timing = harness.best(lambda: harness.call(ours, path), 2)
    harness.compare("chats to packed batches", timing, "TRL", theirs, _as_many_labels)
    print(f"Rows are {timing.result[1]:.2%} full.")
    older = harness.call(
        ours, path, python=harness.beside_ours("older_tokenizers", "tokenizers==0.23.*")
    )
    harness.compare("the same on tokenizers 0.23", older, "TRL", theirs, _as_many_labels)
