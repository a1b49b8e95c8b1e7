import hypothesis
import numpy as np
import pytest
import seqio
from hypothesis import strategies as st

import tasks
from tests import helpers
from tests.chatting import styles

ONCE = {"shuffle": False, "num_epochs": 1}


def rows_of(batches):
    return [
        list(zip(*(batch[key].tolist() for key in ("input_ids", "labels", "position_ids")), strict=True))
        for batch in batches
    ]  # fmt: skip


def row(documents, width, pad_id, pack):
    """The slow and obvious way, from (prompt, answer) pairs."""
    cells = [
        (token, token if place >= max(len(prompt), 1) else -100, place)
        for prompt, answer in documents
        for place, token in enumerate(prompt + answer)
    ]
    start = 0 if pack else len(cells)
    return cells + [(pad_id, -100, start + place) for place in range(width - len(cells))]


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    st.lists(st.text("abc", min_size=1, max_size=20), min_size=1, max_size=9), st.booleans()
)
def test_rows_hold_their_documents_apart(lines, pack):
    task = tasks.Task("t", tasks.Text(helpers.write("t.txt", lines)), vocabulary="bytes")
    loader = tasks.Loader(task, {"targets": 21}, tasks.CausalLM(pack), **ONCE)
    seen = []
    for batch in loader:
        own = [origin.line - 1 for origin in loader.origins()[0]]
        documents = [([], [*helpers.BYTES.encode(lines[n]), 1]) for n in own]
        assert rows_of([batch]) == [row(documents, 21, 0, pack)]
        assert {array.dtype for array in batch.values()} == {np.dtype(np.int64)}
        seen += own
    assert sorted(seen) == list(range(len(lines)))


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(("style", "matches"), [("llama", False), ("llama", True), ("smol", False)])
def test_a_long_document_has_one_bos_if_the_tokenizer_adds_it(tool, style, matches, use_cached):
    vocabulary = tasks.vocabulary(styles.model(style), special_tokens="match" if matches else None)
    line = " ".join(helpers.prose(5))
    helpers.text_task("t", ["<|begin|>" * matches + line], vocabulary=vocabulary)
    if use_cached:
        tool()
    ids = [vocabulary.bos_id] * (style == "llama") + vocabulary.encode(line) + [vocabulary.eos_id]
    assert vocabulary.pad_id == vocabulary.eos_id
    pieces = [ids[at : at + 16] for at in range(0, len(ids), 16)]
    expected = [row([([], piece)], 16, vocabulary.eos_id, False) for piece in pieces]
    arguments = "t", {"targets": 16}, tasks.CausalLM(pack=False), "train", use_cached
    assert rows_of(tasks.Loader(*arguments, **ONCE)) == expected
    assert rows_of(seqio.get_dataset(*arguments, **ONCE).as_numpy_iterator()) == expected


@pytest.mark.parametrize("eos_in_cache", [False, True])
def test_a_prompt_is_joined_to_its_answer_and_has_no_loss(tool, eos_in_cache):
    vocabulary = tasks.vocabulary(styles.model("llama"))
    source = tasks.Table(
        helpers.write("qa.csv", ["q,a", "Why?, Because"]), {"inputs": "q", "targets": "a"}
    )
    steps = [seqio.preprocessors.tokenize_and_append_eos, seqio.CacheDatasetPlaceholder()]
    pairs = tasks.Task("qa", source, None, steps if eos_in_cache else None, vocabulary=vocabulary)
    text = helpers.text_task("text", ["Plain"], vocabulary=vocabulary)
    tasks.register(pairs, tasks.Mixture("mix", [(pairs, 1), (text, 1)]))
    tool()
    bos, eos, encode = [vocabulary.bos_id], [vocabulary.eos_id], vocabulary.encode
    documents = [
        (bos + encode("Why?"), encode(" Because") + eos),
        ([], bos + encode("Plain") + eos),
    ]
    expected = sorted(row([each], 16, eos[0], False) for each in documents)
    lengths, converter = {"inputs": 8, "targets": 8}, tasks.CausalLM(False, vocabulary)
    assert (
        sorted(rows_of(tasks.Loader("mix", lengths, converter, "train", True, **ONCE))) == expected
    )
    dataset = seqio.get_mixture_or_task("mix").get_dataset(lengths, num_epochs=1)
    for given in (dataset, dataset.map(lambda example: example)):
        assert sorted(rows_of(converter(given, lengths).as_numpy_iterator())) == expected
    with pytest.raises(tasks.TaskcacheError, match="Give it vocabulary="):
        tasks.CausalLM()(dataset.take(1), lengths)
    with pytest.raises(tasks.TaskcacheError, match="needs the lengths of \\['inputs', 'targets'"):
        tasks.Loader("mix", {"targets": 8}, converter, **ONCE)


def test_a_task_that_reads_in_its_own_way_is_refused_if_it_needs_a_bos():
    class Own(tasks.Task):
        def get_dataset(self, *arguments, **options):
            return super().get_dataset(*arguments, **options)

    task = Own("t", tasks.Text(helpers.write("t.txt", ["a"])), vocabulary=styles.model("llama"))
    with pytest.raises(tasks.TaskcacheError, match="cannot place its BOS"):
        tasks.Loader(task, {"targets": 8}, tasks.CausalLM(), **ONCE)
