"""The special tokens of Hugging Face tokenizers: in the data, and around a document."""

import hashlib
import http.server
import json
import pathlib
import shutil
import threading

import pytest
import seqio
import tokenizers

import tasks
from tests import helpers
from tests.helpers import built, text_task, tokenizer_file

pytestmark = pytest.mark.tokenizers

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
T5, XLM_R = "google-t5/t5-small", "FacebookAI/xlm-roberta-base"
GPT_2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ONCE = {"shuffle": False, "num_epochs": 1}
SPELLED = "old <s>price</s> new <pad> <extra_id_0> <|endoftext|> <|im_end|> <mask> <unk>"


def vocabulary(name, **options):
    tokenizer_file(name)
    return tasks.vocabulary(name, **options)


@pytest.mark.parametrize("name", [T5, XLM_R, GPT_2, SMOL])
def test_spellings_are_text_unless_matched(tool, name):
    words = vocabulary(name)
    added = json.loads(pathlib.Path(tokenizer_file(name)).read_text())["added_tokens"]
    special = {token["id"] for token in added if token["special"]} - {words.unk_id}
    assert not special & set(words.encode(SPELLED + " ＜/s＞"))
    # T5 has no piece for "<".
    expected = SPELLED.replace("<", "") if name == T5 else SPELLED
    assert words.decode(words.encode(SPELLED)) == expected
    text_task("t", ["plain"] * 99 + [SPELLED], vocabulary=name)
    tool("--enable_char_counts")
    assert helpers.stats("t")["targets_chars"] == 99 * 5 + len(expected)

    own = built(tokenizers.Tokenizer.from_file(tokenizer_file(name)))
    matched = vocabulary(name, special_tokens="match").encode(SPELLED)
    assert matched == own.encode(SPELLED, add_special_tokens=False).ids
    assert special & set(matched)


@pytest.mark.parametrize("model", ["BPE", "WordLevel"])
def test_a_model_that_could_make_the_token_by_itself(model):
    pieces = ["!", "<", "s", ">", "?", "<s", "<s>"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    description = {
        "version": "1.0",
        "added_tokens": [
            {"id": pieces.index(token), "content": token, "special": True, **flags}
            for token in ("!", "<s>")
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": model,
            "vocab": {piece: index for index, piece in enumerate(pieces)},
            "unk_token": "?",
            **({"merges": [["<", "s"], ["<s", ">"]]} if model == "BPE" else {}),
        },
    }
    words = tasks.vocabulary(helpers.write("tokenizer.json", json.dumps(description)))
    assert words.encode("<s> !") == ([5, 3, 0] if model == "BPE" else [4, 0])


@pytest.mark.parametrize(
    "steps",
    [None, [lambda dataset: dataset.take(999), P.tokenize, CACHE], [CACHE, P.tokenize]],
)
def test_data_that_often_spells_one_needs_a_choice(tool, steps):
    lines = ["plain"] * 98 + ["end<|endoftext|>"] * 2
    task = text_task("t", lines, vocabulary=vocabulary(GPT_2), preprocessors=steps)
    message = "2 of the first 100 examples spell a special token, such as '<|endoftext|>'"
    tokenizes_late = bool(steps) and steps[0] is CACHE
    tool(fails=None if tokenizes_late else message)
    with pytest.raises(tasks.TaskcacheError, match='special_tokens="match"'):
        task.get_dataset(use_cached=tokenizes_late)
    for choice in ("text", "match"):
        out = tool(f"--gin_bindings=t/vocabulary.special_tokens = '{choice}'").out
        assert "built" in out or tokenizes_late
        last = helpers.plain(task.get_dataset(None, use_cached=True, shuffle=False))
        is_matched = any(example["targets"] == [437, 50256] for example in last)
        assert is_matched == (choice == "match")


class OwnConverter(seqio.LMFeatureConverter):
    pass


@pytest.mark.parametrize("foreign", [[], [lambda dataset: dataset.take(9)]])
@pytest.mark.parametrize("kind", [seqio.LMFeatureConverter, OwnConverter])
def test_matched_documents_get_no_second_bos_or_eos(foreign, kind):
    words = vocabulary(SMOL, special_tokens="match")
    lines = ["<|im_start|>a<|im_end|>", "a", "a<|im_end|>"]
    task = text_task(
        "t", lines, vocabulary=words, preprocessors=[P.tokenize, *foreign, P.append_eos]
    )
    (a,) = words.encode("a")
    examples = helpers.plain(task.get_dataset(None, shuffle=False))
    assert [example["targets"] for example in examples] == [[1, a, 2], [a, 2], [a, 2]]
    (row,) = tasks.Loader(task, {"targets": 6}, kind(), **ONCE)
    assert row["decoder_input_tokens"].tolist() == [1, a] * 3
    assert row["decoder_target_tokens"].tolist() == [a, 2] * 3


@pytest.mark.parametrize(
    ("name", "bos", "shown"),
    [
        (GPT_2, 50256, "BOS 50256 '<|endoftext|>', EOS 50256 '<|endoftext|>'"),
        (SMOL, 1, "BOS 1 '<|im_start|>', EOS 2 '<|im_end|>'"),
        (T5, 0, "BOS 0 '<pad>', EOS 1 '</s>'"),
    ],
)
def test_documents_start_from_the_tokenizers_bos(tool, name, bos, shown):
    task = text_task("t", ["one", "two"], vocabulary=vocabulary(name))

    def starts(converter, task=task):
        (row,) = tasks.Loader(task, {"targets": 4}, converter, **ONCE)
        return row["decoder_input_tokens"][::2].tolist()

    for kind in (seqio.LMFeatureConverter, OwnConverter, seqio.DecoderFeatureConverter):
        converter = kind()
        assert starts(converter) == [bos, bos]
        assert converter.bos_id == 0
        assert starts(kind(bos_id=7)) == [7, 7]
    chosen = vocabulary(name, bos=task.vocabulary.pieces([9])[0])
    assert starts(seqio.LMFeatureConverter(), task.replace(vocabulary=chosen)) == [9, 9]
    assert shown in tool().out
    assert shown in tool("preview").out


def test_a_hub_that_cannot_be_asked_is_not_a_model_without_a_config():
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

    helpers.write("hub/models--a--b/refs/main", "0" * 40)
    snapshot = pathlib.Path(
        helpers.write(f"hub/models--a--b/snapshots/{'0' * 40}/tokenizer.json", "")
    )
    shutil.copy(tokenizer_file(SMOL), snapshot)
    code = """
        import huggingface_hub, tasks
        try:
            print(tasks.vocabulary("a/b").eos_id)
        except tasks.TaskcacheError as error:
            print(error)
        huggingface_hub.constants.HF_HUB_OFFLINE = False
        print(tasks.vocabulary("a/b").eos_id)
    """
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1", "HF_ENDPOINT": endpoint}
        out, _ = helpers.python(helpers.write_code("ask.py", code), env=environment)
        server.shutdown()
    assert out.startswith("The BOS and EOS of 'a/b'")
    assert out.endswith("\n0\n")


def test_reading_a_cache_builds_no_tokenizer(tool, monkeypatch):
    task = text_task("t", ["one"], vocabulary=vocabulary(SMOL))
    tool("--enable_char_counts")
    expected = [*task.vocabulary.encode("one"), 2]
    monkeypatch.setattr("tasks.vocabularies.tokenizers_library.tokenizer", None)
    mixture = tasks.Mixture("m", [task.replace(vocabulary=SMOL)], tasks.rates.Characters())
    (row,) = tasks.Loader(
        mixture, {"targets": 2}, seqio.LMFeatureConverter(), use_cached=True, **ONCE
    )
    assert row["decoder_target_tokens"].tolist() == expected
    assert helpers.plain(mixture.get_dataset(use_cached=True, **ONCE)) == [{"targets": expected}]


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        (T5, "abd9ffb6e026"),
        (XLM_R, "bfbdbdd73e4f"),
        (GPT_2, "06cead7d6f60"),
        (SMOL, "ea2753adcbe0"),
    ],
)
def test_either_release_of_the_library_writes_these_bytes(tool, name, digest):
    """CI runs this on both."""
    texts = [
        "The  quick fox's 1,234 dogs",
        "日本語のテキスト",
        " Wow!! مرحبا 😀",
        "def f(x):\treturn x",
    ]
    lines = [f"{text} {number}" for number in range(50) for text in texts]
    text_task("t", [*lines, SPELLED], vocabulary=vocabulary(name))
    err = tool("--enable_char_counts").err
    files = ("train.tfrecord-00000-of-00001", "stats.train.json")
    written = b"".join(pathlib.Path("cache/t", file).read_bytes() for file in files)
    assert hashlib.sha256(written).hexdigest()[:12] == digest
    assert err.count("environment of its own") == tokenizers.__version__.startswith("0.")


@pytest.mark.parametrize("bos", [None, "!"])
@pytest.mark.parametrize(
    "last_step", [tasks.preprocessors.split_long, tasks.preprocessors.concatenate]
)
def test_a_piece_or_window_keeps_a_first_token_that_equals_the_bos(bos, last_step):
    words = vocabulary(GPT_2, special_tokens="match", bos=bos)
    lines = ["a b! d", "! x", "y"]
    task = text_task(
        "t", lines, vocabulary=words, preprocessors=[P.tokenize, P.append_eos, last_step]
    )
    rows = tasks.Loader(task, {"targets": 2}, seqio.LMFeatureConverter(pack=False), **ONCE)
    kept = [row["decoder_target_tokens"][row["decoder_loss_weights"] == 1] for row in rows]
    assert sorted(i for ids in kept for i in ids) == sorted(
        i for line in lines for i in [*words.encode(line), 50256]
    )


def test_joined_documents_keep_the_bos_that_they_spell():
    words = vocabulary(SMOL, special_tokens="match")
    steps = [P.tokenize, P.append_eos, tasks.preprocessors.concatenate]
    task = text_task("t", ["<|im_start|>a"] * 2, vocabulary=words, preprocessors=steps)
    (row,) = tasks.Loader(task, {"targets": 6}, seqio.LMFeatureConverter(), **ONCE)
    assert row["decoder_target_tokens"].tolist() == [1, *words.encode("a"), 2] * 2


def test_seqios_own_masks_are_refused_a_token_of_id_0():
    task = text_task("t", ["Hi!"], vocabulary=vocabulary(GPT_2))
    with pytest.raises(tasks.TaskcacheError, match="'targets' holds a real 0"):
        next(tasks.Loader(task, {"targets": 4}, OwnConverter(pack=False), **ONCE))
