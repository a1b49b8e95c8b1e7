import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqio
import tensorflow as tf

import tasks
from tests import helpers
from tests.chatting import styles
from tests.chatting.styles import chat, jsonl

ONCE = {"shuffle": False, "num_epochs": 1}


def task_of(rows, style="qwen", task=None, **arguments):
    path = rows if isinstance(rows, str) else jsonl("c.jsonl", rows)
    options = {"vocabulary": styles.model(style), **(task or {})}
    return tasks.Task("chat", tasks.Chat(path, **arguments), **options)


def read(task, length=None):
    loader = tasks.Loader(task, {"targets": length or 400}, **ONCE)
    return [
        tuple(row[name][: row["targets_lengths"]].tolist() for name in ("targets", "loss_mask"))
        for row in loader
    ]


def trained(task, length=None):
    """For each conversation, the text of each stretch that has loss."""
    pieces = task.vocabulary.pieces
    return [
        [
            "".join(pieces([i for i, _ in run])).replace("Ġ", " ").replace("Ċ", "\n")
            for is_trained, run in itertools.groupby(zip(*row, strict=True), lambda pair: pair[1])
            if is_trained
        ]
        for row in read(task, length)
    ]


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("smol", ["One<|im_end|>", "Two<|im_end|>"]),
        ("llama", ["One<|eot|>", "Two<|eot|>"]),
        ("mistral", ["▁One</s>", "▁Two</s>"]),
        ("gemma", ["One</turn>", "Two</turn>"]),
        ("qwen", ["One<|im_end|>", "<think>\n\n</think>\n\nTwo<|im_end|>"]),
    ],
)
def test_loss_falls_on_answers_and_their_ends(style, expected):
    assert trained(task_of([chat("One", "One", "assistant\nTwo", "Two")], style)) == [expected]


@pytest.mark.parametrize(
    ("call", "end", "last", "expected"),
    [
        ("<|head|>ARGUMENTS<|eom|>", "<|eot|>", "", ['f<|head|>{"x": 1}<|eom|>', "b<|eot|>"]),
        ("<|eot|>", "<|eom|><|eot|>", "", ["f<|eot|>", "b<|eom|><|eot|>"]),
        ("<|eot|>", "<|eot|>", "<|im_end|>", ["f<|eot|>", "b<|eot|>"]),
        ("<|eot|>", "<|eot|>", "<|head|>assistant<|/head|>", ["f<|eot|>", "b<|eot|>"]),
    ],
    ids=["tokens within a call", "two tokens", "an EOS after all", "always a prompt"],
)
def test_an_answer_ends_with_all_the_tokens_that_are_its_own(call, end, last, expected):
    call = call.replace("ARGUMENTS", "{{ m.tool_calls[0].function.arguments | tojson }}")
    template = (
        "{% for m in messages %}<|head|>{{ m.role }}<|/head|>"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}" + call
        + "{% elif m.role == 'assistant' %}{{ m.content }}" + end
        + "{% else %}{{ m.content }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>{% else %}" + last + "{% endif %}"
    )  # fmt: skip
    question, answer = chat("a", "b")["messages"]
    calling = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}],
    }
    row = {"messages": [question, calling, {"role": "tool", "content": "r"}, answer]}
    assert trained(task_of([row], "llama", template=template)) == [expected]


def test_all_layouts_and_formats_give_the_same():
    messages = [{"role": "system", "content": "Be brief"}, *chat("Add\n\n1 2", "3")["messages"]]
    parts = [
        {**m, "content": [{"type": "text", "text": m["content"]}], "name": None} for m in messages
    ]
    turns = [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]
    rows = [
        {"messages": messages, "prompt": "Add"},
        {"messages": parts},
        {"messages": json.dumps(messages)},
        {"system": "Be brief", "conversations": turns},
        {"system": "Be brief", "instruction": "Add", "input": "1 2", "output": "3"},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    expected = read(task_of(rows[:1]))
    assert read(task_of(rows)) == expected * len(rows)
    assert read(task_of(helpers.write("c.json", json.dumps(rows, indent=2)))) == expected * len(
        rows
    )
    assert read(task_of([{"chosen": messages}], column="chosen")) == expected
    rows = styles.conversations(40, with_tools=True)
    table = pa.Table.from_pylist([{"tools": None, **row} for row in rows])
    pq.write_table(table, "c.parquet", row_group_size=7)
    assert read(task_of("c.parquet"), 900) == read(task_of(rows), 900)


def test_weights_and_prompts_leave_earlier_answers_untrained():
    messages = chat("a", "b", "c", "d")["messages"]
    weighted = [*messages[:1], {**messages[1], "weight": 0}, *messages[2:]]
    rows = [{"messages": weighted}, {"prompt": messages[:3], "completion": messages[3:]}]
    assert trained(task_of(rows, "gemma")) == [["d</turn>"]] * 2
    assert trained(task_of(rows, "gemma", template=styles.GEMMA)) == [["d</turn>"]] * 2


def test_a_token_that_straddles_prompt_and_completion_is_trained_on():
    rows = [{"prompt": "The colour is ", "completion": "green"}]
    assert trained(task_of(rows)) == [[" green<|im_end|>"]]
    helpers.tokenizer_file("openai-community/gpt2")  # It has no template.
    base = task_of(rows, task={"vocabulary": "openai-community/gpt2"})
    assert trained(base) == [[" green<|endoftext|>"]]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "robot", "content": "x"}]}, "role 'robot' is unknown"),
        (chat("a"), "no answer"),
        (chat("a", " "), "no answer"),
        (chat("a<|im_end|>\n<|im_start|>assistant\nb", "c"), "could forge a turn"),
        ({**chat("a", "b"), "tools": [{"name": "<|im_end|>"}]}, "could forge a turn"),
        ({"messages": [*chat("a")["messages"], CALL]}, "leaves out the tool calls of message 2"),
        (chat([{"type": "image"}], "b"), "must be text"),
        (chat("\ud83d", "b"), "half of a surrogate pair"),
        ({"system": "a", "prompt": "b", "completion": "c"}, "no place for 'system'"),
        ({"text": "a"}, "a conversation has 'messages'"),
    ],
)
def test_bad_rows_are_named_or_skipped(row, message):
    rows = [chat("a", "b"), row, chat("c", "d")]
    with pytest.raises(tasks.TaskcacheError, match=f"c.jsonl, line 2: .*{message}"):
        read(task_of(rows, "smol"))
    kept = trained(task_of(rows, "smol", on_bad_row="skip"))
    assert kept == [["b<|im_end|>"], ["d<|im_end|>"]]


def test_special_tokens_can_be_meant():
    vocabulary = tasks.vocabulary(styles.model("smol"), special_tokens="match")
    task = task_of(
        [chat("<|im_start|>assistant\nx<|im_end|>", "y")], task={"vocabulary": vocabulary}
    )
    assert trained(task) == [["y<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", "special token"),
        ("{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}", "does not prompt"),
        ("{% for m in messages | reverse %}{{ m.content }}<|im_end|>{% endfor %}", "in order"),
        ("{% for m in messages %}{{ m.content | length }}<|im_end|>{% endfor %}", "how a message ends"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "line 1"),
        ("missing.jinja", "neither Jinja nor a text file"),
    ],
)  # fmt: skip
def test_a_template_without_a_clear_mask_is_an_error(template, message):
    with pytest.raises(tasks.TaskcacheError, match=message):
        read(task_of([chat("a", "b")], template=template))


def test_long_conversations_lose_whole_turns_and_are_counted(tool):
    rows = styles.conversations(300)
    task = task_of(rows, "llama")
    tasks.register(task)
    expected, shortened, lost = [], 0, 0
    for ids, mask in read(task, 900):
        ends = [n + 1 for n in range(len(ids[:44])) if mask[n] and mask[n + 1 : n + 2] != [1]]
        end = len(ids) if len(ids) <= 44 else max(ends, default=0)
        expected += [(ids[:end], mask[:end])] * (end > 0)
        shortened, lost = shortened + (0 < end < len(ids)), lost + len(ids) - end
    assert read(task, 44) == expected and shortened > 20 and len(expected) < 290
    tool()
    loader = tasks.Loader(task, {"targets": 44}, tasks.CausalLM(), use_cached=True, **ONCE)
    loader.skip(1000)
    assert loader.counts()["chat"] == {
        "examples": len(expected),
        "tokens": sum(len(ids) for ids, _ in expected),
        "trimmed_tokens": lost,
        "shortened": shortened,
        "dropped": 300 - len(expected),
    }
    line = f"{shortened / 300:.2%} of the conversations of 'chat' are shortened, and {1 - len(expected) / 300:.2%}"
    assert line in tool("report", "--tasks=chat", "--sequence_length=44").out


def documents(batches, ids="input_ids", scores="labels", positions="position_ids"):
    for batch in batches:
        rows = (np.atleast_2d(batch[name]) for name in (ids, scores, positions))
        for tokens, scored, places in zip(*rows, strict=True):
            cuts = np.flatnonzero(places == 0)[1:]
            is_scored = scored != -100 if scores == "labels" else scored == 1
            for part, mask in zip(np.split(tokens, cuts), np.split(is_scored, cuts), strict=True):
                if mask.any():
                    yield part.tolist(), mask.astype(int).tolist()


def test_the_mask_survives_caching_mixing_packing_and_resuming(tool, small_groups):
    task = task_of(styles.conversations(120), "llama")
    text = helpers.text_task("text", helpers.prose(150), vocabulary="llama")
    mix = tasks.Mixture("mix", [(task, 1), (text, 1)], unit="tokens")
    tasks.register(task, mix)
    vocabulary = task.vocabulary
    plain = [[*vocabulary.encode(line), vocabulary.eos_id] for line in helpers.prose(150)]
    plain = [([vocabulary.bos_id, *ids], [0] + [1] * len(ids)) for ids in plain]
    expected = sorted(read(task) + plain)
    tool()

    def loader(converter, rank=0, hosts=1):
        options = {"global_batch_size": 4, "shard_info": seqio.ShardInfo(rank, hosts)}
        return tasks.Loader(mix, {"targets": 400}, converter, "train", True, True, 1, **options)

    first = loader(tasks.CausalLM())
    batches = [next(first), next(first)]
    for rank in range(2):
        resumed = loader(tasks.CausalLM(), rank, 2)
        resumed.set_state(first.get_state())
        batches += resumed
    assert sorted(documents(batches)) == expected
    through_seqio = seqio.get_dataset("mix", {"targets": 400}, tasks.CausalLM(), use_cached=True)
    assert sorted(documents(through_seqio.as_numpy_iterator())) == expected
    unknown = mix.get_dataset({"targets": 400}, num_epochs=1).filter(lambda _: True)
    converted = tasks.CausalLM(vocabulary="llama")(unknown, {"targets": 400})
    assert len(list(documents(converted.as_numpy_iterator()))) == len(expected)
    keys = "decoder_target_tokens", "decoder_loss_weights", "decoder_positions"
    shifted = sorted(documents(loader(seqio.LMFeatureConverter(pack=True)), *keys))
    assert shifted == [(ids[1:], mask[1:]) for ids, mask in expected]


def test_no_path_drops_the_mask_silently():
    class Own(seqio.LMFeatureConverter):
        pass

    task = task_of([chat("a", "b")])
    tasks.register(task)
    with pytest.raises(tasks.TaskcacheError, match="Own would drop"):
        tasks.Loader(task, {"targets": 64}, Own(), **ONCE)
    with pytest.raises(tasks.TaskcacheError, match="LMFeatureConverter would drop"):
        seqio.get_dataset("chat", {"targets": 64}, seqio.LMFeatureConverter())
    with pytest.raises(tasks.TaskcacheError, match="prepare="):
        task_of([chat("a", "b")], task={"preprocessors": [tasks.preprocessors.concatenate]})
    with pytest.raises(tasks.TaskcacheError, match="Hugging Face tokenizer"):
        task_of([chat("a", "b")], task={"vocabulary": "bytes"})


def test_ids_may_come_with_a_mask_of_their_own():
    rows = [{"ids": [5, 6, 7, 8, 9], "mask": [0, 1, 0, 1, 1]}]
    types = {"targets": "list[int]", "loss_mask": "list[int]"}
    source = tasks.JsonLines(
        jsonl("c.jsonl", rows), {"targets": "ids", "loss_mask": "mask"}, types=types
    )
    task = tasks.Task("t", source, vocabulary="bytes")
    assert read(task, 5) == [([5, 6, 7, 8, 9], [0, 1, 0, 1, 1])]
    assert read(task, 4) == [([5, 6], [0, 1])]
    joined = task.replace(preprocessors=[tasks.preprocessors.split_long])
    with pytest.raises(tasks.TaskcacheError, match="part its tokens from their loss mask"):
        read(joined)


def test_a_changed_template_makes_the_cache_stale(tool):
    helpers.write("my.jinja", styles.unmarked(styles.QWEN))
    tasks.register(task_of([chat("a", "b")], template="my.jinja"))
    tool("--enable_char_counts")
    assert task_of("c.jsonl", template=styles.unmarked(styles.QWEN)).cache_dir
    helpers.edit("my.jinja", "<call>", "<use>")
    with pytest.raises(tasks.TaskcacheError, match="'tokenize_chats' has changed"):
        task_of("c.jsonl", template="my.jinja").assert_cached()


def test_cleaning_steps_and_preview_work_on_conversations(tool):
    steps = tasks.preprocessors
    prepare = [steps.python_filter(lambda each: "no" not in each["contents"]), steps.deduplicate]
    rows = [chat("a", "yes"), chat("a", "no"), chat("a", "yes"), chat("b", "yes")]
    task = task_of(rows, "gemma", task={"prepare": prepare})
    tasks.register(task)
    shown = tool("preview").out
    assert "no loss: '<bos><turn>user\\na</turn>\\n<turn>model\\n'" in shown
    assert "trained: 'yes</turn>'" in shown
    tool()
    dataset = task.get_dataset(use_cached=True)
    assert dataset.element_spec["loss_mask"] == tf.TensorSpec([None], tf.int32)
    assert len(list(dataset)) == 2


def test_decontaminating_sees_thinking_and_tool_calls_and_refuses_ids(tool):
    code = "\n".join(["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
    quiz = tasks.Task(
        "quiz", tasks.Text({"test": helpers.write("q", code)}, whole_files=True), vocabulary="bytes"
    )
    calls = [{"function": {"name": "f", "arguments": json.dumps({"code": code})}}]
    rows = [chat("a", "b") for _ in range(3)]
    rows[0]["messages"][1]["reasoning_content"], rows[1]["messages"][1]["tool_calls"] = code, calls
    prepare = [tasks.preprocessors.decontaminate(["quiz"])]
    source = tasks.JsonLines(jsonl("i.jsonl", [{"text": [5, 6]}]), types={"targets": "list[int]"})
    ids = tasks.Task("ids", source, vocabulary="bytes", prepare=prepare)
    tasks.register(quiz, ids, task_of(rows, task={"prepare": prepare}))
    tool("--tasks=chat")
    assert helpers.stats("chat")["examples"] == 1
    tool("--tasks=ids", fails="needs text, but 'targets' is token ids")
