import functools
import json
import pathlib
import pickle

import numpy as np
import pyarrow as pa
import pytest
import seqio
import tensorflow as tf
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.vocabularies import characters
from tasks.vocabularies.separator import Separator
from tests import helpers
from tests.helpers import built, tokenizer_file

pytestmark = pytest.mark.tokenizers

LINES = [*helpers.prose(50), "日本語のテキスト", "Wow!! مرحبا", "a < b"]


@pytest.mark.parametrize(
    ("name", "eos", "pad", "size"),
    [
        ("google-t5/t5-small", 1, 0, 32100),
        ("openai-community/gpt2", 50256, None, 50257),
        ("FacebookAI/xlm-roberta-base", 2, 1, 250002),
    ],
)
def test_hugging_face_ids_are_the_tokenizers_own(tool, name, eos, pad, size):
    own = built(tokenizers.Tokenizer.from_file(tokenizer_file(name)))
    expected = [own.encode(line, add_special_tokens=False).ids for line in LINES]
    task = helpers.text_task("t", LINES, "test", vocabulary=name)
    words = task.vocabulary
    assert (words.eos_id, words.pad_id, words.vocab_size) == (eos, pad, size)
    assert [words.encode(line) for line in LINES] == expected
    assert words.encode_tf(tf.constant(LINES)).to_list() == expected
    mapped = tf.data.Dataset.from_tensor_slices(LINES).map(words.encode_tf)
    assert [ids.tolist() for ids in mapped.as_numpy_iterator()] == expected
    assert words.decode_tf(tf.constant([*expected[0], eos, 77])).numpy().decode() == LINES[0]
    tool("--enable_char_counts")
    assert helpers.stats("t", "test")["targets_chars"] == sum(
        len(words.decode(ids)) for ids in expected
    )
    for use_cached in (False, True):
        examples = helpers.plain(task.get_dataset(None, "test", use_cached, shuffle=False))
        assert [example["targets"] for example in examples] == [[*ids, eos] for ids in expected]


def test_equality_follows_content(sentence_model, fallback_model):
    name = "openai-community/gpt2"
    resaved = helpers.write(
        "copy/tokenizer.json",
        json.dumps(json.loads(pathlib.Path(tokenizer_file(name)).read_text()), indent=1),
    )
    assert (
        tasks.vocabulary(name)
        == tasks.vocabulary(resaved)
        == pickle.loads(pickle.dumps(tasks.vocabulary("copy")))
    )
    assert tasks.vocabulary(name) != tasks.vocabulary(name, extra_ids=5)
    swapped = json.loads(pathlib.Path(resaved).read_text())
    ids = swapped["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    other = helpers.write("other.json", json.dumps(swapped))
    assert tasks.vocabulary(name) != tasks.vocabulary(other)
    copy = helpers.write("copy.model", pathlib.Path(sentence_model).read_bytes())
    assert (
        tasks.vocabulary(copy)
        == tasks.vocabulary(sentence_model)
        != tasks.vocabulary(fallback_model)
    )
    assert tasks.vocabulary("bytes") == seqio.ByteVocabulary()


def test_t5s_own_sentinels_count_as_extra_ids():
    tokenizer_file("google-t5/t5-small")
    for asked, extra, size in ((0, 100, 32100), (100, 100, 32100), (128, 128, 32128)):
        words = tasks.vocabulary("google-t5/t5-small", asked)
        assert (words.extra_ids, words.vocab_size) == (extra, size)


def test_get_dataset_says_once_that_id_0_is_a_token(caplog):
    path = helpers.write(
        "gpt2.json", pathlib.Path(tokenizer_file("openai-community/gpt2")).read_bytes()
    )
    task = helpers.text_task("t", ["Hi!"], vocabulary=path)
    task.get_dataset(None)
    task.get_dataset(None)
    assert caplog.text.count("Id 0 is the token '!'") == 1


@pytest.mark.parametrize("name", ["absent.json", "junk.json", "junk.model"])
def test_a_bad_file_is_named(name):
    helpers.write("junk.json", "{}")
    helpers.write("junk.model", "not a model")
    with pytest.raises(tasks.TaskcacheError, match=name):
        tasks.vocabulary(name).encode("x")


@given(
    st.lists(
        st.text(max_size=12) | st.lists(st.integers(0, 12) | st.integers(0, 620), max_size=6),
        max_size=8,
    )
)
def test_characters_summed_from_pieces_are_those_of_decoding(sentence_model, fallback_model, rows):
    for words in map(tasks.vocabulary, ("bytes", sentence_model, fallback_model)):
        ids = [words.encode(row) if isinstance(row, str) else row for row in rows]
        expected = sum(
            len(words.decode_tf(np.array(row, np.int32)).numpy().decode()) for row in ids
        )
        assert characters.in_ids(words, pa.array(ids, pa.large_list(pa.int32()))) == expected


@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", "openai-community/gpt2", "FacebookAI/xlm-roberta-base"]
)
@given(
    st.lists(
        st.text(max_size=12) | st.lists(st.integers(-8, 8) | st.integers(0, 300), max_size=6),
        max_size=8,
    )
)
def test_characters_of_hugging_face_ids_are_those_of_decoding(name, rows):
    words = tasks.vocabulary(tokenizer_file(name), extra_ids=102 if "t5" in name else 2)
    ids = [
        words.encode(row) if isinstance(row, str) else [i % words.vocab_size for i in row]
        for row in rows
    ]
    expected = sum(len(words.decode(row)) for row in ids)
    assert characters.in_ids(words, pa.array(ids, pa.large_list(pa.int32()))) == expected


@functools.cache
def gpt2_with(token, **pre_tokenizer):
    """The content of GPT-2's tokenizer with one more added token, and the library's own reading of it."""
    description = json.loads(pathlib.Path(tokenizer_file("openai-community/gpt2")).read_text())
    description["added_tokens"].append(
        {**description["added_tokens"][0], "id": 50257, "content": token}
    )
    description["pre_tokenizer"] |= pre_tokenizer
    return json.dumps(description), built(tokenizers.Tokenizer.from_str(json.dumps(description)))


@pytest.mark.parametrize("prefix_space", [False, True])
def test_texts_tokenized_as_one_get_the_ids_that_each_gets_alone(prefix_space):
    content, own = gpt2_with("a<|", add_prefix_space=prefix_space)
    words = tasks.vocabulary(helpers.write("tokenizer.json", content), special_tokens="match")
    as_text = tasks.vocabulary("tokenizer.json")
    assert (Separator.of(json.loads(content)) is None) == prefix_space
    edges = st.sampled_from(
        [" ", "  ", "\n", "a", "'s", "<|", "<|endof", "text|>", "<|endoftext|>", "\u0338", "é1"]
    )

    @given(
        st.lists(
            st.lists(edges | st.text(max_size=3), max_size=4).map("".join), min_size=1, max_size=4
        )
    )
    def check(texts):
        texts = [*LINES, *texts * 130]
        expected = [own.encode(text, add_special_tokens=False).ids for text in texts]
        assert (
            words.encode_batch(pa.array(texts, pa.large_binary()).slice(1)).to_pylist()
            == expected[1:]
        )
        together = as_text.encode_batch(pa.array(texts, pa.large_binary())).to_pylist()
        assert together[-4:] == [as_text.encode(text) for text in texts[-4:]]

    check()


@pytest.mark.parametrize("asked", [0, 10, 40])
def test_a_sentencepiece_model_with_its_own_sentinels(sentence_model, asked):
    """As mT5's has. seqio's way to add them is the independent answer."""
    path = helpers.write("own.model", seqio.SentencePieceVocabulary(sentence_model, 10).sp_model)
    expected = seqio.SentencePieceVocabulary(sentence_model, max(asked, 10))
    words = tasks.vocabulary(path, asked)
    assert (words.extra_ids, words.sp_model) == (expected.extra_ids, expected.sp_model)
    steps = [seqio.preprocessors.tokenize, tasks.preprocessors.span_corruption]
    for vocabulary in (words, seqio.SentencePieceVocabulary(path)):
        source = tasks.Text(helpers.write("t.txt", helpers.prose(50)))
        task = tasks.Task("t", source, preprocessors=steps, vocabulary=vocabulary)
        example = helpers.plain(task.get_dataset({"inputs": 64, "targets": 64}, shuffle=False))[0]
        assert vocabulary.tokenizer.id_to_piece(example["targets"][0]) == "▁<extra_id_0>"
